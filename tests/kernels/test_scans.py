"""Cumulative ops, along rows and down columns, held and looped."""

from math import inf, nan

import pytest
import torch

SHAPES = [((9, 7), 1), ((2, 1500), 1), ((1, 20_001), 1), ((9, 70), 0), ((700, 17), 0)]


@pytest.mark.parametrize(("shape", "dim"), SHAPES, ids=str)
def test_running_sums_and_extremes(accy, shape, dim):
    def function(x):
        return (x * 2).cumsum(dim) - x, x.cumsum(dim).cummax(dim).values

    launches = accy.check(function, accy.whole(*shape), exact=True)
    assert {launch.kind for launch in launches} == {"scan"}
    assert all(launch.cubin.spill_bytes == 0 for launch in launches)


@pytest.mark.parametrize(("shape", "dim"), SHAPES, ids=str)
def test_a_running_product_from_the_end(accy, shape, dim):
    signs = accy.whole(*shape, low=0, high=2) * 2 - 1
    assert accy.check(lambda x: x.flip(dim).cumprod(dim).flip(dim), signs, exact=True)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16], ids=str)
def test_a_running_sum_accumulates_in_a_wide_dtype(accy, dtype):
    x = accy.whole(2, 900, low=0, high=3, dtype=dtype)
    (launch,) = accy.check(lambda x: x.cumsum(1), x, exact=True)
    assert launch.kind == "scan"


def test_infinities_and_nan_carry_on(accy):
    rows = [[-inf, -inf, 1, 2, -inf], [1, inf, inf, 0, 3], [2, 1, nan, 5, 0]]
    x = torch.tensor(rows, device=accy.device)
    assert accy.check(lambda x: (x.logcumsumexp(1), x.cummin(1).values, x.cumsum(1)), x)


def test_a_scan_shares_a_kernel_with_the_reductions_of_its_row(accy):
    (launch,) = accy.check(lambda x: x.softmax(1).cumsum(1), x := accy.randn(3, 1000))
    assert launch.reads_once(x)
