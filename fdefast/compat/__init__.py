"""The interfaces of FDEint and torchfde, so that their programs run with one changed import."""

from ._fdeint import FDEint, get_outputs
from ._torchfde import fdeint, fdeint_adjoint

__all__ = ["FDEint", "fdeint", "fdeint_adjoint", "get_outputs"]
