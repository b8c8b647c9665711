from collections.abc import Callable
from typing import Any

import torch

def instruction_sets() -> list[str]: ...
def prefer_huge_pages(address: int, size: int, /) -> None: ...

class Backend:
    def __init__(
        self,
        find_kernel: int,
        parallel_for: int,
        dtypes: tuple[torch.dtype, ...],
        allocate: Callable[[int, torch.dtype, torch.device], torch.Tensor],
        /,
    ) -> None: ...
    def launch(
        self,
        kernel: str,
        dtype: torch.dtype,
        device: torch.device,
        device_index: int,
        stream: int,
        workers: int,
        shared_bytes: int,
        arguments: dict[str, Any],
        /,
    ) -> dict[str, torch.Tensor]: ...
