"""Linear interpolation in time, constant beyond the ends."""

from typing import NamedTuple

import torch

from .._kernels.graph import Indices
from .._kernels.scheme import on_device


class Interpolation(NamedTuple):
    """For each wanted time: the known times round it, and how far it is from the first."""

    before: torch.Tensor
    after: torch.Tensor
    share: torch.Tensor

    @staticmethod
    def between(
        known: torch.Tensor, wanted: torch.Tensor, dtype: torch.dtype, device: torch.device
    ) -> "Interpolation":
        """Both sets of times have one row, or one for each row of the result."""
        rows = max(len(known), len(wanted))
        wanted = wanted.expand(rows, -1).contiguous()
        after = torch.searchsorted(known[0] if len(known) == 1 else known, wanted, right=True)
        after = after.clamp(1, known.shape[1] - 1)
        start, end = (known.expand(rows, -1).gather(1, index) for index in (after - 1, after))
        share = ((wanted - start) / (end - start)).nan_to_num(1)  # the last time may repeat
        share = share.clamp(0, 1).to(dtype).to(device)
        after = after.to(device)
        return Interpolation(after - 1, after, share)

    def of(self, values: torch.Tensor) -> torch.Tensor:
        """From (rows, known, ...) to (rows, wanted, ...)."""
        if len(self.share) == 1:
            low, high = (values.index_select(1, index[0]) for index in (self.before, self.after))
        else:
            row = torch.arange(len(values), device=values.device)[:, None]
            low, high = values[row, self.before], values[row, self.after]
        return torch.lerp(low, high, self.share.view(*self.share.shape, *[1] * (values.ndim - 2)))


def interpolate(values: torch.Tensor, known: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    return Interpolation.between(known, wanted, values.dtype, values.device).of(values)


def at_places(values: torch.Tensor, places: Indices) -> torch.Tensor:
    """From (1 or batch, times, ...) to the times that (1 or batch, any) places pick."""
    index = on_device(places.ravel(), values.device)
    if len(places) == 1:
        return values.index_select(1, index)
    row = torch.arange(len(values), device=values.device)[:, None]
    return values[row, index.view(places.shape)]
