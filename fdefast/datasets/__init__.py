"""Data with a known equation, to try learning and discovery on."""

from .case_studies import CaseStudy, case_study
from .curves import CurveCase, kelvin, lorenz, lotka_volterra
from .fields import Field, advection_diffusion, bounded_field, burgers, integer_field, levy_walk

__all__ = [
    "CaseStudy",
    "CurveCase",
    "Field",
    "advection_diffusion",
    "bounded_field",
    "burgers",
    "case_study",
    "integer_field",
    "kelvin",
    "levy_walk",
    "lorenz",
    "lotka_volterra",
]
