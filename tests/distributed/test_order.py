"""Where a plan puts collectives and their waits."""

import torch

from tests import stages
from torch_accy.lowering.plan import CallStep

collectives = torch.ops._c10d_functional


def reduce(x, name="sum"):
    return collectives.wait_tensor(collectives.all_reduce(x, name, "group"))


def order(function, count):
    """Calls by their ops, collectives by what they take, and kernels by their names."""

    def name(step):
        if not isinstance(step, CallStep):
            return step.template.name
        op = step.call.name.partition(".")[2]
        return step.call.args[1] if op == "all_reduce" else op.removesuffix("_tensor")

    args = (torch.empty(4096, 4096, device="meta") for _ in range(count))
    return " ".join(map(name, stages.plan_of(function, *args).steps))


def test_a_wait_comes_just_before_what_needs_it():
    def function(x, w):
        total = reduce(x)
        return total + (w @ w).sin() @ w

    assert order(function, 2) == "sum mm sin mm wait add"


def test_what_needs_a_wait_yields_to_what_does_not():
    assert order(lambda x, w: (reduce(x).sin() @ w, w @ w), 2) == "sum mm wait sin mm"


def test_a_result_that_is_only_returned_is_waited_for_last():
    assert order(lambda x, w: (reduce(x), w @ w), 2) == "sum mm wait"


def test_collectives_are_in_flight_together_if_the_program_lets_them():
    def function(x, y, w):
        first, second = reduce(x), reduce(y, "max")
        return (second @ (w @ w)) @ first

    assert order(function, 3) == "sum max mm wait mm wait mm"


def test_only_the_next_collective_passes_work_that_waits():
    """Else a model that gathers each layer's weights would gather them all at once."""

    def function(x, first, second, third):
        return x @ reduce(first) @ reduce(second, "max") @ reduce(third, "min")

    assert order(function, 4) == "sum max wait mm min wait mm wait mm"


def test_collectives_keep_their_order_whichever_is_ready_or_needed_first():
    def function(x, y):
        slow, quick = reduce((x @ x).sin()), reduce(y, "max")
        return quick @ y, slow

    assert order(function, 2) == "mm sin sum max wait mm wait"


def test_equal_collectives_are_not_merged():
    assert order(lambda x: reduce(x) + reduce(x), 1) == "sum sum wait wait add"


def test_an_operand_is_not_written_over_before_the_wait():
    def function(x, w):
        total = reduce(x)
        x.mul_(2)
        return total, w @ w

    assert order(function, 2) == "sum mm wait mul"
