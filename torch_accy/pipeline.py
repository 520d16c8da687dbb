"""The stages in order: FX graph -> accy graph -> plan -> source -> a function that runs it."""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from torch_accy.artifact import Chooser, KernelSource, Launch
from torch_accy.failures import Stage, Stages, built_in, unguarded
from torch_accy.fx_to_accy import import_graph
from torch_accy.ir.printer import format_graph
from torch_accy.ir.verify import verify
from torch_accy.lowering.batch import Batch
from torch_accy.lowering.lower import lower
from torch_accy.lowering.plan import AnyTemplate, Plan
from torch_accy.lowering.verify import verify_plan
from torch_accy.options import Options
from torch_accy.passes import simplify
from torch_accy.passes.rounding import harden_conversions
from torch_accy.runtime.executor import Executor
from torch_accy.runtime.tensors import host_names
from torch_accy.target import FIRST_ARCH, find_target
from torch_accy.triton_emit.host import FUNCTION, emit_host
from torch_accy.triton_emit.kernel import emit_kernel

log = logging.getLogger("torch_accy")


def make_plan(
    gm: GraphModule, device: torch.device, options: Options, names: Sequence[str] = ()
) -> Plan:
    stage = Stages(gm, device, options)
    target = find_target(options.target, device)
    with stage("import"):
        graph = import_graph(
            gm,
            device,
            strict=options.strict,
            names=names,
            lacking={dtype for dtype, arch in FIRST_ARCH.items() if target.arch < arch},
            work_limit=options.work_limit,
        )
    with stage("simplify"):
        if options.numerics == "eager":
            graph = harden_conversions(graph)
        graph = simplify(graph)
        verify(graph)
    if log.isEnabledFor(logging.DEBUG):
        log.debug("%s", format_graph(graph))
    with stage("lower"):
        plan = lower(graph, target, options)
        verify_plan(plan)
    return plan


def chooser(template: AnyTemplate) -> Chooser:
    @functools.cache
    def source(variant: Any) -> KernelSource:
        emitted = emit_kernel(template.build(variant), fp_fusion=template.numerics != "eager")
        log.debug("%s", emitted.text)
        return emitted

    def choose(aligned: bool, sizes: tuple[int, ...], spills: int = 0) -> Launch:
        chosen: tuple[Any, int] = template.variant(aligned, sizes, spills)
        variant, blocks = chosen
        table = template.table(variant) if isinstance(template, Batch) else None
        leaner = functools.partial(choose, aligned, sizes, spills + 1)
        return Launch(
            source(variant), blocks, table, leaner, template.pieces[0].target.shared_bytes
        )

    return choose


def load(
    plan: Plan, executor: Executor, *, trusts_inputs: bool, stage: Stage = unguarded
) -> Callable[[list[Any]], Any]:
    scope: dict[str, Any] = {"math": math, "torch": torch, **host_names(plan.graph.device)}
    with stage("emit"):
        host = emit_host(plan, trusts_inputs=trusts_inputs)
        log.debug("%s", host.text)
        exec(compile(host.text, "<accy host>", "exec"), scope)
    scope |= host.objects
    for number, (name, template) in enumerate(host.kernels.items()):
        scope[name] = executor.kernel(built_in(stage, chooser(template), executor, number))
    return executor.bind(scope[FUNCTION])
