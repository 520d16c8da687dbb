"""Programs on which the fuzzer found a fault, as it shrank them."""

import torch

from tests.fuzz.oracle import check
from tests.fuzz.program import Input


def test_an_updated_input_is_reduced_across_its_layout():
    def program(x0, x1):
        return [x0.add_(x1).flatten(0, 1).amin([0])]

    assert check(program, [Input((2, 4), torch.int64, order=(1, 0)), Input((4,), torch.int64)])


def test_a_symbolic_size_that_is_guarded_to_be_one_broadcasts():
    def program(x):
        return [x[:, 1:-1:2] + x]

    assert check(program, [Input((8, 4, 3))], symbolic=True)
