"""Dynamo's entry."""

from __future__ import annotations

from typing import Any

import torch
from functorch.compile import min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd

from torch_accy import pipeline
from torch_accy.aten.decompositions import decompositions
from torch_accy.options import Options
from torch_accy.runtime.interpreter import Interpreter


def accy(
    gm: Any, example_inputs: Any, mode: Any = None, options: Any = None, name: Any = None
) -> Any:
    parsed = Options.parse(mode, options)

    def compile_graph(gm: Any, example_inputs: Any) -> Any:
        plan = pipeline.make_plan(gm, torch.device("cpu"), parsed)
        run = pipeline.load(plan, Interpreter(), trusts_inputs=True)
        run._boxed_call = True
        return run

    return aot_autograd(
        fw_compiler=compile_graph,
        decompositions=decompositions(),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )(gm, example_inputs)
