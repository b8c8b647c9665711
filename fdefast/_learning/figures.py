"""Where results draw themselves."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(is_for_file: bool, **options: Any) -> "Figure":
    """Only pyplot's figures can be shown, but it keeps each one alive and may open a window."""
    if is_for_file:
        from matplotlib.figure import Figure

        return Figure(layout="constrained", **options)
    from matplotlib import pyplot

    return pyplot.figure(layout="constrained", **options)
