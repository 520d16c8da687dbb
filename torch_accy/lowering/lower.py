"""The steps from a graph to its plan."""

from __future__ import annotations

from dataclasses import replace

from torch_accy.errors import InvalidArtifact
from torch_accy.ir.graph import Graph, Node, Value
from torch_accy.lowering.buffers import plan_lifetimes
from torch_accy.lowering.dependencies import reads_of, writes_of
from torch_accy.lowering.fusion import fuse
from torch_accy.lowering.kernels import kernel_step
from torch_accy.lowering.legality import broken_rule
from torch_accy.lowering.plan import CallStep, Plan, Step
from torch_accy.lowering.splitting import split_reductions
from torch_accy.lowering.tasks import find_tasks
from torch_accy.lowering.template import Template
from torch_accy.options import Options
from torch_accy.target import Target


def lower(graph: Graph, target: Target, options: Options) -> Plan:
    graph = split_reductions(graph, target)
    tasks = find_tasks(graph, target)
    places = tasks.places
    steps: list[Step] = []
    templates: dict[Template, Template] = {}
    for fused in fuse(tasks, target, options.work_limit):
        if isinstance(work := fused.work, Node):
            reads, writes = tuple(reads_of(work, places)), tuple(writes_of(work, places))
            steps.append(CallStep(work.origin, reads, writes, work))
            continue
        step = kernel_step(work, fused, tasks, target, options.numerics)
        if rule := broken_rule(work):
            raise InvalidArtifact(f"{step.template.name} is no legal group: {rule}", step.origin)
        steps.append(replace(step, template=templates.setdefault(step.template, step.template)))
    returned = [places[x].buffer for x in graph.outputs if isinstance(x, Value)]
    return Plan(graph, target, places, tuple(steps), plan_lifetimes(steps, returned))
