"""The Mittag-Leffler function: its arguments, dtypes and devices."""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from .._arguments import as_tensor, can_read, cast, extremes
from .._kernels.mittag_leffler import evaluate, evaluate_array
from .._kernels.native import has_kernels

_LARGEST_ALPHA = 10
# Rounding grows like Gamma(1 - beta), which E itself does not do at whole alpha and beta.
_LEAST_BETA, _LARGEST_BETA = -5, 100


def mittag_leffler(
    z: Tensor | ArrayLike, alpha: Tensor | ArrayLike, beta: Tensor | ArrayLike = 1.0
) -> Any:
    """The Mittag-Leffler function, `E(z) = sum over k >= 0 of z^k / Gamma(alpha k + beta)`.

    `E(-t^alpha)` solves the Caputo problem `D^alpha y = -y`, `y(0) = 1`. The three arguments
    broadcast, and the result is differentiable in each. A value too large for the dtype is `inf`.

    Args:
        z: Real or complex.
        alpha: In (0, 10].
        beta: In [-5, 100].

    Returns:
        A tensor if any argument is one, with the dtype and device that torch's arithmetic would
        give. Otherwise a NumPy array or scalar. It is complex if `z` is.
    """
    if isinstance(alpha, float | int) and isinstance(beta, float | int) and _is_plain(z):
        _check_ranges([alpha], [beta])
        return evaluate_array(np.asarray(z), alpha, beta)[()]
    if has_torch_function_variadic(z, alpha, beta):  # so that `solve` records this as one call
        return handle_torch_function(mittag_leffler, (z, alpha, beta), z, alpha, beta)
    given = {"z": z, "alpha": alpha, "beta": beta}
    values = {name: _as_tensor(name, value) for name, value in given.items()}
    _check_parameters(values["alpha"], values["beta"])
    try:
        torch.broadcast_tensors(*values.values())
    except RuntimeError:
        shapes = ", ".join(str(tuple(value.shape)) for value in values.values())
        raise ValueError(f"z, alpha and beta must broadcast, but have shapes {shapes}") from None

    has_tensor = any(isinstance(value, Tensor) for value in given.values())
    typed = (Tensor, np.ndarray) if has_tensor else (np.ndarray, np.generic)
    dtype = _real_dtype(
        [values[name] for name in given if isinstance(given[name], typed)],
        torch.get_default_dtype() if has_tensor else torch.float64,
    )
    if values["z"].is_complex():
        dtype = torch.promote_types(dtype, torch.complex64)
    device = _common_device(values)
    worker = device if has_kernels(device) or device.type == "meta" else torch.device("cpu")
    result = evaluate(*(_in_double(value, worker) for value in values.values()))
    result = cast(result, dtype).to(device)
    return result if has_tensor else result.numpy()[()]


def _is_plain(z: Any) -> bool:
    """Whether z is real float64 data that can go straight to the kernel."""
    if torch.compiler.is_compiling():
        return False
    return isinstance(z, float) or (type(z) is np.ndarray and z.dtype == np.float64 and z.size > 0)


def _as_tensor(name: str, value: Any) -> Tensor:
    return as_tensor(name, float(value) if isinstance(value, int) else value)  # may exceed int64


def _check_parameters(alpha: Tensor, beta: Tensor) -> None:
    for name, value in (("alpha", alpha), ("beta", beta)):
        if value.is_complex():
            raise TypeError(f"{name} must be real, got {value.dtype}")
    _check_ranges(_extremes(alpha), _extremes(beta))


def _check_ranges(alphas: list[float], betas: list[float]) -> None:
    for extreme in alphas:
        if not 0 < extreme <= _LARGEST_ALPHA:
            raise ValueError(f"alpha must be in (0, {_LARGEST_ALPHA}], got {extreme}")
    for extreme in betas:
        if not _LEAST_BETA <= extreme <= _LARGEST_BETA:
            raise ValueError(f"beta must be in [{_LEAST_BETA}, {_LARGEST_BETA}], got {extreme}")


def _extremes(value: Tensor) -> list[float]:
    """The least and greatest entries, or nothing where they cannot be read."""
    return list(extremes(value)) if value.numel() and not value.is_meta and can_read(value) else []


def _real_dtype(values: list[Tensor], default: torch.dtype) -> torch.dtype:
    """Torch's promotion: tensors with axes outrank those without."""
    inexact = [value for value in values if value.is_floating_point() or value.is_complex()]
    deciding = [value for value in inexact if value.ndim] or inexact
    dtypes = [value.dtype.to_real() for value in deciding]
    return functools.reduce(torch.promote_types, dtypes or [default])


def _common_device(values: dict[str, Tensor]) -> torch.device:
    devices = {value.device for value in values.values() if value.device.type != "cpu"}
    if len(devices) > 1:
        places = ", ".join(f"{name} on {value.device}" for name, value in values.items())
        raise ValueError(f"z, alpha and beta must share a device, but have {places}")
    return devices.pop() if devices else torch.device("cpu")


def _in_double(value: Tensor, device: torch.device) -> Tensor:
    dtype = torch.complex128 if value.is_complex() else torch.float64
    if value.device == device:
        return cast(value, dtype)
    if value.is_cpu and value.ndim == 0:
        # A CPU scalar travels as a kernel argument. A copy would wait, and break a CUDA graph.
        return torch.ones((), dtype=dtype, device=device) * value.to(dtype)
    return value.to(device).to(dtype)
