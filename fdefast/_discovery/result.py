"""What discovery returns, and its JSON form."""

import abc
import dataclasses
import importlib
import json
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from .._learning.arguments import Array
from .._learning.figures import Target, finished, new_figure
from .._learning.threads import one_thread
from .equation import Equation, Model
from .terms import Library, Term

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMAT, _VERSION = "fdefast.discovery", 1
# The module and class of each kind of Setting. They import this one, so each is loaded on demand.
_SETTINGS = {
    "curves": (".curves.setting", "Curves"),
    "field": (".fields.setting", "FieldSetting"),
    "walk": (".walks.setting", "WalkSetting"),
}


class Setting(abc.ABC):
    """The data of one kind of problem, with the way to simulate and to draw a model of them.

    A subclass is a dataclass of float arrays, numbers, strings, lists and None, with an entry in
    `_SETTINGS`. Its kind and its fields' names are part of the JSON format: rename none, and give
    any new field a default.
    """

    kind: ClassVar[str]

    @abc.abstractmethod
    def simulate(self, model: Model, library: Library, t: Any = None, **options: Any) -> Array:
        """The model's solution, at the data's own times if `t` is None."""

    @abc.abstractmethod
    def plot(self, model: Model | None, library: Library, figure: Any) -> None:
        """Draw the data, and the model if there is one, on an empty Matplotlib figure."""


@dataclass(frozen=True, eq=False, repr=False)
class Discovery:
    """The outcome of `discover` and `discover_walk`.

    Attributes:
        candidates: The plausible models, best first. Empty where nothing can be learnt.
        adequate: Whether the best model explains the data down to their noise.
        verdict: Why not, if it does not.
        notes: What else the reader should know, such as dependences among the terms.
        library: The terms that were on offer.
    """

    candidates: list[Model]
    adequate: bool
    setting: Setting
    library: Library
    verdict: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def equations(self) -> list[Equation]:
        """The best model's equations, one for each state."""
        return list(self.candidates[0].equations) if self.candidates else []

    def __str__(self) -> str:
        lines = []
        if not self.candidates:
            lines.append(f"No equation found: {self.verdict}.")
        elif not self.adequate:
            lines += [f"No adequate model: {self.verdict}.", "The closest, not to be trusted:"]
        lines += map(str, self.equations)
        if self.adequate and len(self.candidates) > 1:
            lines.append(f"Plausible models besides this: {len(self.candidates) - 1} (.candidates)")
        return "\n".join(lines + [f"Note: {note}." for note in self.notes])

    __repr__ = __str__

    def summary(self) -> str:
        """The printout, then the intervals and the other candidates."""
        lines = [str(self)]
        for equation in self.equations:
            if equation.intervals:
                lines += ["", f"Estimates for {equation.state}, with 95 % intervals:"]
                lines += [f"  {line}" for line in equation.describe_intervals()]
        if self.candidates:
            lines += ["", "score  rms        model"]
        for model in self.candidates:
            lines.append(
                f"{model.score:5.1f}  {model.rms:<9.3g}  {'; '.join(map(str, model.equations))}"
            )
        return "\n".join(lines)

    @one_thread("scipy.linalg")
    def simulate(self, t: Any = None, *, candidate: int = 0, **options: Any) -> Array:
        """A candidate's solution at the times `t` (default: the data's), laid out as the data."""
        return self.setting.simulate(self._model(candidate), self.library, t, **options)

    @one_thread("scipy.linalg")
    def plot(self, path: Target = None, *, candidate: int = 0) -> "Figure":
        """Draws the data against a candidate, and saves them to `path` if there is one."""
        figure = new_figure(path)
        model = self._model(candidate) if self.candidates else None
        self.setting.plot(model, self.library, figure)
        doubt = "" if self.adequate else "No adequate model. The closest, not to be trusted:\n"
        title = f"{doubt}{model}" if model else f"No equation found: {self.verdict}"
        return finished(figure, path, title)

    def latex(self, *, candidate: int = 0) -> str:
        return self._model(candidate).latex()

    def to_json(self, path: Target = None) -> str:
        """The whole result, data included, as JSON text; written to `path` if that is given."""
        content = {
            "format": _FORMAT,
            "version": _VERSION,
            "adequate": self.adequate,
            "verdict": self.verdict,
            "notes": self.notes,
            "equations": self.equations,
            "candidates": self.candidates,
            "library": self.library.names,
            "functions": [term.name for term in self.library if term.function],
            "kind": self.setting.kind,
            "setting": self.setting,
        }
        text = json.dumps(_plain(content), allow_nan=False)
        if path is not None:
            Path(path).write_text(text, encoding="utf-8")
        return text

    @classmethod
    def from_json(
        cls, source: str | os.PathLike[str], *, terms: Iterable[Term] = ()
    ) -> "Discovery":
        """Open what `to_json` of this or any earlier release made, from its text or its file.

        JSON holds no code. To simulate terms that were Python functions, give them as `terms`.
        """
        is_text = isinstance(source, str) and source.lstrip().startswith("{")
        content = json.loads(str(source) if is_text else Path(source).read_text(encoding="utf-8"))
        if not isinstance(content, dict) or content.get("format") != _FORMAT:
            raise ValueError("source is not a saved discovery")
        if content["version"] > _VERSION or content["kind"] not in _SETTINGS:
            raise ValueError("source was saved by a later release of fdefast: upgrade to open it")
        content = _restored(content)
        given = {name: _absent(name) for name in content["functions"]}
        given |= {term.name: term for term in Library(terms)}
        return cls(
            [_model(saved) for saved in content["candidates"]],
            content["adequate"],
            _build(_setting_class(content["kind"]), content["setting"]),
            Library(given.get(name, name) for name in content["library"]),
            content["verdict"],
            content["notes"],
        )

    def _model(self, candidate: int) -> Model:
        count = len(self.candidates)
        if not count:
            raise ValueError(f"no equation was found: {self.verdict}")
        if not -count <= candidate < count:
            raise ValueError(f"candidate must be below {count}, not {candidate}")
        return self.candidates[candidate]


def _setting_class(kind: str) -> type[Setting]:
    module, name = _SETTINGS[kind]
    return getattr(importlib.import_module(module, __package__), name)


def _absent(name: str) -> Term:
    def function() -> Any:
        raise ValueError(f"the term {name!r} was a Python function: give it to from_json as terms=")

    return Term(name, function)


def _plain(value: Any) -> Any:
    """Strict JSON has neither arrays with a shape nor NaN and infinity, so these are tagged."""
    if dataclasses.is_dataclass(value):
        value = {entry.name: getattr(value, entry.name) for entry in dataclasses.fields(value)}
    if isinstance(value, np.ndarray):
        return {"$array": _plain(value.ravel().tolist()), "shape": list(value.shape)}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, dict):
        return {key: _plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    return value


def _restored(value: Any) -> Any:
    if isinstance(value, list):
        return [_restored(entry) for entry in value]
    if not isinstance(value, dict):
        return value
    if "$array" in value:
        return np.array(_restored(value["$array"]), dtype=np.float64).reshape(value["shape"])
    if "$float" in value:
        return float(value["$float"])
    return {key: _restored(entry) for key, entry in value.items()}


def _build(kind: Any, saved: dict[str, Any]) -> Any:
    known = {entry.name for entry in dataclasses.fields(kind)}
    return kind(**{key: value for key, value in saved.items() if key in known})


def _model(saved: dict[str, Any]) -> Model:
    for equation in saved["equations"]:
        equation["intervals"] = {name: tuple(ends) for name, ends in equation["intervals"].items()}
    equations = tuple(_build(Equation, equation) for equation in saved["equations"])
    return _build(Model, saved | {"equations": equations})
