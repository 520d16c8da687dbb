"""Arguments, variants, memory and what an observer sees."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.observing import Traffic, observe
from tests.runtime.sources import COPY, GATHER, SOFTMAX, assert_same, interpret, source
from torch_accy.artifact import Launch
from torch_accy.errors import InvalidArtifact
from torch_accy.runtime.interpreter import Interpreter


def softmax(x):
    out = torch.empty_like(x)
    interpret(SOFTMAX, x, out, sizes=tuple(x.shape), blocks=(len(x) + 1) // 2)
    return out


def test_a_masked_row_kernel_matches_eager():
    x = torch.randn(5, 1000).bfloat16()
    torch.testing.assert_close(softmax(x), x.softmax(1))


def test_threads_take_turns():
    inputs = [torch.randn(9, 64).bfloat16() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(softmax, inputs), strict=True):
            torch.testing.assert_close(y, x.softmax(1))


def test_scalars_have_their_declared_types():
    kernel = source(
        "ints:*i64 floats:*fp64 narrow:i32 wide:i64 double:fp64 single:fp32",
        """
        tl.store(ints, narrow * narrow)
        tl.store(ints + 1, narrow.to(tl.int64) * narrow)
        tl.store(ints + 2, wide * wide)
        tl.store(floats, double)
        tl.store(floats + 1, single)
        """,
    )
    ints, floats = torch.empty(3, dtype=torch.int64), torch.empty(2, dtype=torch.float64)
    interpret(kernel, ints, floats, sizes=(2**16, 2**16), scalars=(0.1, 0.1))
    assert ints.tolist() == [0, 2**32, 2**32]
    assert floats.tolist() == [0.1, torch.tensor(0.1).item()]


def test_a_choice_is_made_once_for_each_alignment_and_size():
    asked = []

    def choose(aligned, sizes):
        asked.append((aligned, sizes))
        return Launch(COPY, 1)

    kernel, x, out = Interpreter().kernel(choose), torch.randn(9), torch.empty(8)
    for start, n in [(0, 8), (1, 8), (4, 5), (0, 8), (1, 8)]:
        kernel(0, (x[start:], out), (n,))
        assert_same(out[:n], x[start : start + n])
    assert asked == [(True, (8,)), (False, (8,)), (True, (5,))]


def test_zero_blocks_launch_nothing():
    with observe() as launches:
        interpret(COPY, torch.empty(0), torch.empty(0), sizes=(0,), blocks=0)
    assert launches == []


def test_an_empty_tensor_may_be_passed_if_it_is_not_read():
    with observe() as launches:
        interpret(COPY, torch.empty(0), torch.empty(0), sizes=(0,))
    assert launches[0].traffic["x"] == Traffic(0, 0, 0, 0)


def test_bind_passes_stream_zero():
    assert Interpreter().bind(lambda args, stream: (args, stream))([1]) == ([1], 0)


@pytest.mark.parametrize(
    ("x", "sizes", "message"),
    [
        (torch.zeros(17).bfloat16()[1:], (2, 8), "x = .* is not a multiple of 16"),
        (torch.zeros(16).bfloat16(), (2, 4), "columns = 4 is not a multiple of 8"),
        (torch.zeros(16).bfloat16(), (2**31, 8), "rows = 2147483648 does not fit i32"),
        (torch.zeros(16), (2, 8), "but got torch.float32"),
        (torch.zeros(16, device="meta").bfloat16(), (2, 8), "on meta"),
    ],
)
def test_broken_promises_are_errors(x, sizes, message):
    with pytest.raises(InvalidArtifact, match=message):
        interpret(SOFTMAX, x, torch.zeros(16).bfloat16(), sizes=sizes)


@pytest.mark.parametrize("offset", [-1, 4])
@pytest.mark.parametrize(
    "access", ["tl.load(x + n)", "tl.store(x + n, 1.0)", "tl.atomic_add(x + n, 1.0)"]
)
def test_every_access_is_bounds_checked(access, offset):
    with pytest.raises(InvalidArtifact, match=rf"x\[{offset}\] is out of bounds"):
        interpret(source("x:*fp32 n:i32", access), torch.zeros(4), sizes=(offset,))


def test_a_pointer_may_not_reach_another_argument():
    x, y = torch.zeros(4), torch.zeros(4)
    distance = (y.data_ptr() - x.data_ptr()) // 4
    with pytest.raises(InvalidArtifact, match="out of bounds"):
        interpret(source("x:*fp32 y:*fp32 n:i64", "tl.load(x + n)"), x, y, sizes=(distance,))


def test_a_pointer_may_leave_its_view_within_the_storage():
    base = torch.arange(8.0)
    interpret(source("x:*fp32", "tl.store(x + 3, tl.load(x - 2))"), base[3:5])
    assert base.tolist() == [0, 1, 2, 3, 4, 5, 1, 7]


def test_a_masked_lane_is_undefined_unless_other_is_given():
    kernel = source(
        "x:*fp32 out:*fp32",
        """
        i = tl.arange(0, 2)
        tl.store(out + i, tl.load(x + i, i < 1))
        tl.store(out + 2 + i, tl.load(x + i, i < 1, 7.0))
        tl.store(out + 4, tl.load(x + 9, tl.program_id(0) > 0, 0.0))
        """,
    )
    interpret(kernel, torch.ones(1), out := torch.empty(5))
    assert_same(out, torch.tensor([1, torch.nan, 1, 7, 0]))


def test_a_failed_check_is_an_index_error():
    table, out = torch.tensor([5.0, 6.0]), torch.empty(3)
    interpret(GATHER, torch.tensor([1, 0, 1]), table, out, sizes=(2, 3))
    assert out.tolist() == [6, 5, 6]
    with pytest.raises(IndexError, match=r"^model.py:3: index out of range$"):
        interpret(GATHER, torch.tensor([1, 2, 1]), table, out, sizes=(2, 3))


def test_a_check_that_would_not_be_compiled_is_refused():
    unchecked = dataclasses.replace(GATHER, has_checks=False)
    with pytest.raises(InvalidArtifact, match="has_checks"):
        interpret(unchecked, torch.tensor([0]), torch.ones(1), torch.ones(1), sizes=(1, 1))


def test_parameters_must_be_those_of_the_function():
    wrong = dataclasses.replace(COPY, parameters=COPY.parameters[:2])
    with pytest.raises(InvalidArtifact, match="declares"):
        interpret(wrong, torch.ones(1), torch.ones(1))


def test_tensors_may_require_grad_or_come_from_inference_mode():
    x = torch.randn(8, requires_grad=True)
    with torch.inference_mode():
        out = torch.empty(8)
    interpret(COPY, x, out, sizes=(8,))
    assert_same(out, x.detach())


def test_programs_can_run_in_reverse():
    kernel, last = source("x:*i32", "tl.store(x, tl.program_id(0))"), torch.empty(1).int()
    interpret(kernel, last, blocks=3)
    assert last == 2
    with observe(reverse=True):
        interpret(kernel, last.fill_(9), blocks=3)
    assert last == 0


def test_observers_see_requested_and_distinct_bytes():
    kernel = source(
        "x:*fp32 out:*fp64",
        """
        i = tl.arange(0, 4)
        tl.store(out + tl.program_id(0) * 3 + i, tl.load(x + i // 2), i < 3)
        """,
    )
    tensors = torch.ones(2), torch.empty(6, dtype=torch.float64)
    with observe() as outer, observe() as inner:
        interpret(kernel, *tensors, blocks=2)
    interpret(kernel, *tensors, blocks=2)

    (record,) = inner
    assert outer == inner
    assert (record.source, record.blocks) == (kernel, 2)
    assert record.traffic == {"x": Traffic(32, 0, 8, 0), "out": Traffic(0, 48, 0, 48)}


def test_the_users_tools_see_no_aten_op():
    class Refuse(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            raise AssertionError(op)

    kernel = source("x:*fp32 y:*fp8e5", "tl.store(y, libdevice.erf(tl.load(x)))")
    x, y = torch.tensor([9.0]), torch.zeros(1, dtype=torch.float8_e5m2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        interpret(kernel, x, y)
    with Refuse():
        interpret(kernel, x, y)
    assert [event.name for event in profile.events() if "aten" in event.name] == []
    assert y.item() == 1
