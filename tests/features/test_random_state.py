"""Whatever backward recomputes, it must see the numbers that forward drew."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.backend.helpers import accy, kernels

sweep = pytest.mark.sweep
DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "rand": lambda x: x * torch.rand_like(x),
    "randn": lambda x: x * torch.randn(x.shape),
    "dropout1d": lambda x: F.dropout1d(x, 0.5),
}
EACH_DRAW = pytest.mark.parametrize(
    "name", [x if x in ("dropout", "rand") else pytest.param(x, marks=sweep) for x in DRAWS]
)


def gradient_matches(fn, dtype=torch.float32):
    """`fn` multiplies by random factors, so at 1 its gradient is its value."""
    x, compiled = torch.ones(32, 64, dtype=dtype, requires_grad=True), accy(fn, strict=True)
    with kernels():
        first, second = compiled(x), compiled(x)
        (gradient,) = torch.autograd.grad(first.sum(), x)
    assert not torch.equal(first, second)
    torch.testing.assert_close(gradient, first)


@EACH_DRAW
def test_a_checkpointed_draw(name):
    gradient_matches(lambda x: checkpoint(DRAWS[name], x * 2, use_reentrant=False) * 3)


@EACH_DRAW
@pytest.mark.parametrize("budget", [0, pytest.param(0.001, marks=sweep)])
def test_a_draw_under_a_memory_budget(name, budget):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        gradient_matches(lambda x: DRAWS[name](x * 2) * 3)


def test_a_redrawn_mask_under_a_budget_of_nothing():
    with torch._functorch.config.patch(activation_memory_budget=0):
        gradient_matches(lambda x: checkpoint(DRAWS["dropout"], x, use_reentrant=False) * 2)
