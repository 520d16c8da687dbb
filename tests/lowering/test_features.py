"""What a kernel needs of its GPU is found at any depth, and refused before Triton sees it."""

import pytest
import torch

from tests import stages
from tests.lowering.kernel_ir import calling, helper, kernel, nested
from torch_accy.errors import CapabilityMismatch
from torch_accy.kernel.features import check_features, required_features
from torch_accy.target import TARGETS

DEPTHS = pytest.mark.parametrize("depth", [0, 1, 4])


def converting(dtype):
    return lambda b, x: b.convert(x, dtype)


def atomic(combine, dtype):
    def fill(b, x):
        pointer = b.parameter("out", dtype, pointer=True)
        b.store(pointer, b.constant(0, torch.int32), b.convert(x, dtype), None, combine)

    return fill


@DEPTHS
@pytest.mark.parametrize(
    ("dtype", "lacks", "has"), [(torch.bfloat16, "t4", "a100"), (torch.float8_e4m3fn, "a10", "l4")]
)
def test_a_dtype_that_the_target_lacks(dtype, lacks, has, depth):
    fill = nested(converting(dtype), depth)
    for built in kernel(fill), kernel(nested(calling("inner"), depth), helper("inner", fill)):
        check_features(built, TARGETS[has])
        name = str(dtype).removeprefix("torch.")
        with pytest.raises(CapabilityMismatch, match=f"model.py:12.*{name}, which {lacks}"):
            check_features(built, TARGETS[lacks])


@DEPTHS
@pytest.mark.parametrize(
    ("combine", "dtype"), [("sum", torch.int8), ("sum", torch.float16), ("max", torch.float32)]
)
def test_an_atomic_that_no_target_has(combine, dtype, depth):
    check_features(kernel(nested(atomic(combine, torch.int32), depth)), TARGETS["t4"])
    with pytest.raises(CapabilityMismatch, match=f"atomic {combine} on"):
        check_features(kernel(nested(atomic(combine, dtype), depth)), TARGETS["b200"])


def test_a_helper_that_is_not_reached_needs_nothing():
    assert not required_features(kernel(calling(), helper("unused", converting(torch.bfloat16))))


def test_a_users_program_is_refused_on_the_real_path():
    x = torch.empty(8, dtype=torch.bfloat16, device="meta")
    with pytest.raises(CapabilityMismatch, match="bfloat16, which t4"):
        plan = stages.plan_of(torch.relu, x, target="t4")
        stages.traced_launch(plan, *plan.steps)
