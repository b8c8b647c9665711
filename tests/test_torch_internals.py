"""Torch's private names stay in one module, and mean what that module says."""

import ast
import re
from pathlib import Path

import pytest
import torch

from fdefast import _torch_internals as internals

PACKAGE = Path(__file__).parents[1] / "fdefast"
OF_NAMED_TUPLES = {"_replace", "_fields", "_asdict", "_make"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(source):
    """An object's type cannot be seen, so any private name counts that the file does not define."""
    nodes = list(ast.walk(ast.parse(source)))
    own = OF_NAMED_TUPLES | set(re.findall(r"(?:def |self\.)(_\w+)", source))

    def is_use(node):
        match node:
            case (
                ast.Attribute(attr=name)
                | ast.Call(
                    func=ast.Name("getattr" | "hasattr" | "setattr"),
                    args=[_, ast.Constant(str(name)), *_],
                )
            ):
                return is_private(name) and (name not in own or "torch." in ast.unparse(node))
            case ast.Import() | ast.ImportFrom(level=0):
                return re.search(r"\btorch\b.*\b_[a-zA-Z]", ast.unparse(node))
            case ast.Constant(str(text)):
                return re.search(r"\btorch(\.\w+)*\._[a-zA-Z]", text)
            case ast.Call(func=ast.Name("super"), args=[skipped, _]):
                return "Function" in ast.unparse(skipped)

    return [ast.unparse(node) for node in nodes if is_use(node)]


@pytest.mark.parametrize(
    "source",
    [
        "torch._C._DisableFuncTorch()",
        "x._version",
        "hasattr(model, '_orig_mod')",
        "from torch._C import DisableTorchFunction",
        "from torch import _foreach_norm",
        "'torch._dynamo' in sys.modules",
        "super(torch.autograd.Function, f).apply",
    ],
)
def test_the_scan_sees_each_way_to_reach_a_private_name(source):
    assert private_uses(source)


def test_no_other_module_uses_a_private_name_of_torch():
    uses = {
        path.relative_to(PACKAGE).as_posix(): private_uses(path.read_text(encoding="utf-8"))
        for path in PACKAGE.rglob("*.py")
    }
    assert uses.pop("_torch_internals.py")
    assert {name: found for name, found in uses.items() if found} == {}


def test_sequence_numbers_tell_older_nodes_from_newer_ones():
    older = torch.ones(1, requires_grad=True).exp()
    mark = internals.next_sequence_number()
    newer = older.exp()
    assert internals.sequence_number(older.grad_fn) < mark
    assert internals.sequence_number(newer.grad_fn) == mark
