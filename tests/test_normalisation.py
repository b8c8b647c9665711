"""GroupNorm and RMSNorm in the compiled loop, against torch's own."""

import pytest
import torch
import torch.nn.functional as F
from problems import F64, assert_all_close, solved
from torch import nn

FORMS = {
    "GroupNorm": (lambda: nn.GroupNorm(2, 6), (6,)),
    "GroupNorm with a further axis": (lambda: nn.GroupNorm(3, 6, eps=0.1), (6, 2)),
    "GroupNorm without weights": (lambda: nn.GroupNorm(1, 6, affine=False), (6,)),
    "group_norm": (lambda: lambda y: F.group_norm(y, 2, bias=y.new_ones(6)), (6,)),
    "torch.group_norm": (lambda: lambda y: torch.group_norm(y, 2, None, None, 0.1, False), (6,)),
    "RMSNorm": (lambda: nn.RMSNorm(6), (6,)),
    "RMSNorm of the last axis": (lambda: nn.RMSNorm(2, eps=0.1), (3, 2)),
    "rms_norm of two axes": (lambda: lambda y: F.rms_norm(y, [3, 2]), (3, 2)),
    "rms_norm where eps decides": (lambda: lambda y: torch.rms_norm(1e-8 * y, [6]), (6,)),
}


@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.parametrize("name", FORMS)
def test_values_and_gradients_are_those_of_torch(device, name, batch):
    make, shape = FORMS[name]
    layer, y0 = make(), torch.randn(batch, *shape, dtype=F64, device=device)
    weights = list(layer.to(y0).parameters()) if isinstance(layer, nn.Module) else []
    for weight in weights:
        nn.init.normal_(weight)
    compiled, called = (
        solved(lambda t, y: layer(y.sin()), y0, weights, native=native) for native in (True, False)
    )
    assert_all_close(compiled, called, 1e-10)
