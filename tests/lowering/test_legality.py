"""What may fuse, and the reason that each refusal gives."""

import pytest
import torch

from tests import stages


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def kernels_and_reasons(function, *args):
    steps = stages.kernel_steps(stages.plan_of(function, *args, strict=True))
    pieces = [piece for step in steps for piece in step.template.pieces]
    return len(pieces), " | ".join(reason for step in steps for _, reason in step.apart)


SQUARE, INDEX = meta(512, 512), meta(512, dtype=torch.int64)
REFUSED = {
    "another axis": (lambda x: (x[:99].amax(0), x[:99].amax(1)), "reduce along different axes"),
    "another row": (lambda x: x - x.sum(1, keepdim=True).flip(0), "at another index"),
    "a scatter": (lambda x, i: x.index_add(0, i, x).relu(), "every block of the other"),
    "a transposed update": (lambda x: x.add_(x.t().clone()), "overwrite what other threads"),
    "a call between": (lambda x: (y := x.softmax(1)) + (y @ y), "between"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_keeps_its_reason(name):
    function, reason = REFUSED[name]
    count, reasons = kernels_and_reasons(
        function, *(SQUARE, INDEX)[: function.__code__.co_argcount]
    )
    assert count > 1
    assert reason in reasons


FUSED = {
    "siblings": lambda x: (x.sum(1), x.amax(1), x * 2),
    "a row's own result": lambda x: x - x.sum(1, keepdim=True),
    "a column's own result": lambda x: x[:16] - x[:16].sum(0),
    "axes that split to agree": lambda x: x.view(512, 8, 64).softmax(2).view(512, 512) + x,
    "a producer read elsewhere is recomputed": lambda x: (x + 1) * (x + 1).flip(0),
    "an update at the same place": lambda x: x.mul_(x.sum(1, keepdim=True)),
}


@pytest.mark.parametrize("name", FUSED)
def test_one_kernel(name):
    assert kernels_and_reasons(FUSED[name], SQUARE) == (1, "")


def test_past_the_work_limit_fusion_settles_for_what_it_has():
    def chain(x):
        for _ in range(4):
            x = x - x.amax(1, keepdim=True)
        return x

    limited, free = (stages.plan_of(chain, SQUARE, work_limit=limit) for limit in (1, 1000))
    assert len(limited.steps) > len(free.steps) == 1
