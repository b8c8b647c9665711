"""A model's trajectory with its Jacobian, cheap enough for the inner loop of a fit.

    model = Sensitivity(lambda p: lambda t, y: -p[0] * y + p[1], [1.0, 0.0], t, dim=1)
    run = model([2.0, 0.5], y0=[1.0], alpha=0.8)
    run.y, run.jacobian  # and its three parts, run.d_parameters, run.d_y0 and run.d_alpha

Everything is float64 on the CPU, and results are NumPy arrays. A call is fastest where f can be
recorded and uses its parameters as they are, sliced, reshaped or scaled: then no torch code runs.
If it uses exp(p[0]) or p[0] * p[1], each call records it anew. An f that cannot be recorded is
called.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from .._kernels.collocation import Points, Request, run
from .._kernels.native import fixed
from .._kernels.program import Executable, Wanted
from .._recording import Recorder
from .._switches import find_switches, traits
from . import stops
from .called import Caller
from .plan import Plan, make_control
from .problem import make_problem
from .way import record

Array = NDArray[np.float64]
MakeF = Callable[[torch.Tensor], Callable[..., torch.Tensor]]

_LINEAR = (
    *("Accumulate", "Select", "Slice", "Index", "Unbind", "Split", "Cat", "Stack", "Gather"),
    *("View", "UnsafeView", "Reshape", "Expand", "Squeeze", "Unsqueeze", "Permute", "Transpose"),
    *("TBack", "Alias", "Clone", "Copy", "ToCopy", "Neg", "AddB", "Sub", "Rsub", "Sum"),
)
_BILINEAR = ("Mul", "Mm", "Mv", "Dot")


class Trajectory(NamedTuple):
    y: Array  # (times, dim)
    jacobian: Array  # (times, dim, parameters + dim + orders); no columns if none was asked for
    parameters: int

    @property
    def d_parameters(self) -> Array:
        return self.jacobian[..., : self.parameters]

    @property
    def d_y0(self) -> Array:
        return self.jacobian[..., self.parameters : self.parameters + self.y.shape[1]]

    @property
    def d_alpha(self) -> Array:
        """One column for a shared order, or one for each state's."""
        return self.jacobian[..., self.parameters + self.y.shape[1] :]


class _Compiled(NamedTuple):
    """A recording of f at `values`. Nearby, its pool is pool + slopes @ (p - values)."""

    executable: Executable
    values: Array
    pool: Array
    slopes: Array
    links: torch.Tensor
    is_affine: bool


class Sensitivity:
    """Solves D^alpha y = make_f(p)(t, y[, u]) for one trajectory, again and again.

    Args:
        make_f: From a 1-D float64 tensor of parameters to f, which sees `y` as (1, dim).
        parameters: Typical values; there may be none.
        t: Increasing output times, from the start.
        dim: The size of the state.
        u, rtol, atol, breakpoints: As for `solve`. The Jacobian is good to a few times `rtol`.
    """

    @torch.inference_mode(False)  # which turns gradients on, too
    def __init__(
        self,
        make_f: MakeF,
        parameters: ArrayLike,
        t: Any,
        dim: int,
        *,
        u: Any = None,
        rtol: float = 1e-6,
        atol: float = 0.0,
        breakpoints: Any = None,
    ) -> None:
        self._make_f, self._dim = make_f, dim
        self._like = torch.ones(1, dim, dtype=torch.float64, device="cpu")
        problem = make_problem(lambda *x: self._f(*x), t, self._like, 1.0, u, None, None)
        control = make_control(problem, rtol, atol, breakpoints, None, is_checked=False)
        self._plans = [Plan(problem, control, False, highest) for highest in (1, 2)]
        self._arguments = [
            fixed(plan.arguments | plan.accuracy(plan.eps, False) | plan.stops(torch.float64))
            for plan in self._plans
        ]
        samples = self._plans[0].samples
        self._inputs = None if samples is None else samples.detach().contiguous()
        self._seeds: dict[int, torch.Tensor] = {}
        values = np.array(parameters, dtype=np.float64).ravel()
        self._count = len(values)
        self._compiled = self._compile(values)
        if self._compiled and self._compiled.is_affine:
            # Autograd does not see p.item() or p.detach(), but a second recording does.
            first, moved = self._compiled, values * 1.0625 + 0.03125
            pool = self._record(moved)[1]
            expected = first.pool + first.slopes @ (moved - values)
            if (
                pool is None
                or len(pool) != len(expected)
                or not np.allclose(pool.detach().numpy(), expected, 1e-12, 1e-300)
            ):
                self._compiled = first._replace(is_affine=False)

    @property
    def compiled(self) -> bool:
        return self._compiled is not None

    @torch.inference_mode(False)
    def __call__(
        self,
        parameters: ArrayLike,
        y0: ArrayLike,
        alpha: ArrayLike,
        *,
        dy0: ArrayLike = 0.0,
        jacobian: bool = True,
    ) -> Trajectory:
        """`alpha` is one order or one for each state; `dy0` counts where it is above 1.

        Raises SolverError where the solution blows up.
        """
        dim, count = self._dim, self._count
        values = np.asarray(parameters, dtype=np.float64).reshape(count)
        given = np.asarray(alpha, dtype=np.float64).ravel()
        orders = np.full(dim, given)
        if not 0 < given.min() <= given.max() <= 2:
            raise ValueError(f"alpha must lie in (0, 2], not {given}")
        directions = count + dim + len(given) if jacobian else 0
        # y0, dy0, and the size of a change in each direction
        initial = np.ones(2 * dim + directions)
        initial[:dim], initial[dim : 2 * dim] = y0, np.where(orders > 1, dy0, 0)
        if jacobian:
            initial[2 * dim : 3 * dim + count] = np.abs(np.append(values, initial[:dim])).clip(1)
        above_one = int(given.max() > 1)
        plan = self._plans[above_one]
        compiled = self._compiled
        if compiled and not compiled.is_affine:
            compiled = self._compile(values, jacobian)
        if compiled:
            way = self._program_arguments(compiled, values, jacobian)
        else:
            way = self._callback_arguments(plan, values, directions)
        made = run(
            "sensitivities",
            self._like,
            plan.explain,
            alpha=torch.from_numpy(orders),
            initial=torch.from_numpy(initial),
            seeds=self._seeds_for(directions),
            directions=directions,
            parameters=count if jacobian else 0,
            **self._arguments[above_one] | way,
        )
        y = made["states"].numpy().reshape(-1, dim)
        return Trajectory(y, made["jacobian"].numpy().reshape(len(y), dim, directions), count)

    def _seeds_for(self, directions: int) -> torch.Tensor:
        """How y0, dy0 and the orders move in each direction."""
        if directions not in self._seeds:
            dim, first = self._dim, self._count
            seeds = np.zeros((3, dim, directions))
            if directions:
                seeds[0, :, first : first + dim] = np.eye(dim)
                seeds[2, :, first + dim :] = np.eye(dim) if directions > first + dim + 1 else 1
            self._seeds[directions] = torch.from_numpy(seeds)
        return self._seeds[directions]

    def _bind(self, values: Array) -> None:
        self._leaf = torch.tensor(values, device="cpu", requires_grad=True)
        self._f = self._make_f(self._leaf)

    @torch.enable_grad()
    def _record(self, values: Array) -> tuple[Executable | None, torch.Tensor | None]:
        self._bind(values)
        recorded = record(self._plans[0], Recorder())[0]
        if isinstance(recorded, str):
            return None, None
        wanted = Wanted(False, False, tuple([x.requires_grad for x in recorded.tensors]), True)
        executable = recorded.program.executable(self._like, wanted)
        return executable, executable.pool(recorded.tensors, recorded.numbers, self._like)

    def _compile(self, values: Array, with_slopes: bool = True) -> _Compiled | None:
        executable, pool = self._record(values)
        if executable is None or pool is None:
            return None
        slopes = np.zeros((len(pool), len(values)))
        if with_slopes and pool.requires_grad:
            for place in executable.learnt_mask.nonzero().ravel().tolist():
                # Without a seed, since torch imports SymPy to check one, which takes half a second.
                slopes[place] = torch.autograd.grad(
                    pool[place], self._leaf, retain_graph=True, materialize_grads=True
                )[0].numpy()
        links = np.column_stack([*slopes.nonzero(), slopes[slopes != 0]])
        numbers = pool.detach().numpy()
        return _Compiled(
            executable, values, numbers, slopes, torch.from_numpy(links), _is_affine(pool)
        )

    def _program_arguments(self, at: _Compiled, values: Array, jacobian: bool) -> dict[str, Any]:
        # An entry that is a parameter must come out as just that, whatever it was recorded at.
        pool = torch.from_numpy(
            at.pool
            if at.values is values
            else (at.pool - at.slopes @ at.values) + at.slopes @ values
        )
        arguments = at.executable.forward.arguments(pool)
        if jacobian:
            arguments |= at.executable.reverse_arguments(pool)
        graph, plan = at.executable.graph, self._plans[0]
        found = traits(graph)
        arguments["probes_outputs"] = found.reads_time or found.has_narrow_features
        arguments["may_jump"] = found.has_state_switches
        if found.has_time_switches:
            switches = find_switches(
                graph, 1, pool, plan.t0, plan.t0 + plan.span, plan.knots, self._inputs
            )
            arguments |= plan.stops(pool.dtype, stops.at_switches(plan.problem, switches, False))
        arguments.update(
            called=False, inputs=self._inputs, links=at.links, link_count=len(at.links)
        )
        return arguments

    def _callback_arguments(self, plan: Plan, values: Array, directions: int) -> dict[str, Any]:
        with torch.enable_grad():
            self._bind(values)
        dim, caller = self._dim, Caller(plan)
        jacobians = self._like.new_zeros(plan.stages, dim, dim + directions)

        @torch.enable_grad()
        def callback(request: int, index: int) -> None:
            if request != Request.JACOBIANS:
                return caller.evaluate()
            offsets, times = caller.points[Points.OFFSETS :], caller.points[Points.TIMES :]
            for node, point in enumerate(caller.given):
                y = point.clone().requires_grad_()
                value = caller.value(offsets[node], times[node], y)
                for row, entry in enumerate(value[0] if value.requires_grad else ()):
                    of_y, of_parameters = torch.autograd.grad(
                        entry, [y, self._leaf], retain_graph=True, materialize_grads=True
                    )
                    jacobians[node, row, : dim + self._count] = torch.cat([of_y[0], of_parameters])
                if not value.requires_grad:
                    jacobians[node] = 0

        own = {"callback": callback, "jacobians": jacobians, "link_count": 0}
        return caller.arguments | own | {"probes_outputs": True}


def _is_affine(tensor: torch.Tensor) -> bool:
    """Whether autograd's way to the tensor has only ops that are linear in the parameters."""
    waiting = [tensor.grad_fn] if tensor.grad_fn else []
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        sources = [source for source, _ in node.next_functions]
        active, name = [source for source in sources if source], type(node).__name__
        is_scaling = name.startswith(_BILINEAR) or (name.startswith("Div") and sources[0])
        if not name.startswith(_LINEAR) and not (is_scaling and len(active) == 1):
            return False
        waiting += set(active) - seen
        seen.update(active)
    return True
