"""The global search over orders. Its loss jumps wherever the chosen terms change."""

from collections.abc import Callable, Sequence

import numpy as np

from .._learning.arguments import Array


def search_orders(
    loss: Callable[[Array], float],
    bounds: Sequence[tuple[float, float]],
    *,
    seed: int = 0,
    tolerance: float = 1e-4,
) -> Array:
    """The orders within `bounds` that minimise `loss(orders)`.

    One free order is found by Powell's method around the best point of a coarse scan, several by
    differential evolution. Equal bounds fix an order.
    """
    from scipy import optimize

    limits = np.array(bounds, dtype=np.float64)
    if limits.ndim != 2 or limits.shape[1] != 2 or not (limits[:, 0] <= limits[:, 1]).all():
        raise ValueError(f"bounds must be a (low, high) pair for each order, not {bounds}")
    free = limits[:, 0] < limits[:, 1]

    def orders(values: Array) -> Array:
        full = limits[:, 0].copy()
        full[free] = values
        return full

    def objective(values: Array) -> float:
        value = float(loss(orders(values)))
        return value if np.isfinite(value) else 1e150

    if not free.any():
        return limits[:, 0]
    if free.sum() == 1:
        scan = np.linspace(limits[free].min(), limits[free].max(), 21)
        losses = [objective(order) for order in scan[:, None]]
        best = int(np.argmin(losses))
        start, around = scan[best : best + 1], [(scan[max(best - 1, 0)], scan[min(best + 1, 20)])]
        options = {"xtol": tolerance, "maxiter": 1}  # one line search covers one dimension
        found = optimize.minimize(objective, start, method="Powell", bounds=around, options=options)
        return orders(found.x if found.fun < losses[best] else start)

    def has_gathered(intermediate_result: optimize.OptimizeResult) -> bool:
        return bool(np.ptp(intermediate_result.population, axis=0).max() < 10 * tolerance)

    found = optimize.differential_evolution(
        objective, limits[free], popsize=10, maxiter=60, tol=0, polish=False, seed=seed,
        callback=has_gathered,
    )  # fmt: skip
    return orders(found.x)
