"""Looks at the machine code of kernels with matrix products."""

import torch_accy
from torch_accy.runtime import cubin
from torch_accy.target import TARGETS

INSTRUCTIONS = {"a100": "mma.sync", "h100": "wgmma.mma_async", "b200": "tcgen05.mma"}


def steps_of(function, args, target="h100", backward=False):
    report = torch_accy.explain(function, target=target, backward=backward)(*args)
    return [step for graph in report.graphs for step in graph.steps]


def assert_compiles_well(step, target):
    built = cubin.build(step.kernel, TARGETS[target].arch)
    assert built.spill_bytes == 0
    assert built.shared_bytes <= TARGETS[target].shared_bytes
    assert INSTRUCTIONS[target] in built.ptx
