"""A dropout mask as a pure function of a seed, so that backward can draw it again."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_accy.aten.builder import AtenBuilder
from torch_accy.aten.registry import rule
from torch_accy.ir import Value, ew
from torch_accy.ir.evaluate import philox

# Masks count their draws down from here, and the builder counts its own up from 0.
_LAST_DRAW = 2**31 - 1


@torch.library.custom_op(
    "accy::seed",
    mutates_args=(),
    schema="(Device device) -> Tensor",
    tags=[torch.Tag.nondeterministic_seeded],
)
def _seed(device: torch.device) -> Tensor:
    return torch.randint(-(2**63), 2**63 - 1, (), device=device)


@torch.library.custom_op("accy::mask", mutates_args=())
def _mask(seed: Tensor, shape: Sequence[int], number: int, chance: float) -> Tensor:
    bits = philox(seed, _LAST_DRAW - number, math.prod(shape))
    return bits.view(tuple(shape)) < _threshold(chance)


_seed.register_fake(lambda device: torch.empty((), dtype=torch.int64, device=device))
_mask.register_fake(lambda seed, shape, *_: seed.new_empty(shape, dtype=torch.bool))

SEED: Any = torch.ops.accy.seed.default  # the importer makes it the seed of the graph's every draw
MASK: Any = torch.ops.accy.mask.default  # each element is true by `chance`


def _threshold(chance: float) -> int:
    return min(round(chance * 2**32), 2**32 - 1) - 2**31


@rule(MASK)
def mask(g: AtenBuilder, seed: Value, _: object, number: int, chance: float) -> Value:
    return g.apply(ew.LT, g.random(seed, _LAST_DRAW - number, g.result.shape), _threshold(chance))
