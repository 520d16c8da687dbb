"""The steps from a graph to its plan."""

from dataclasses import replace

from torch_accy.errors import InvalidArtifact
from torch_accy.ir.graph import Graph, Node, Value
from torch_accy.lowering.buffers import plan_buffers
from torch_accy.lowering.fusion import footprint, fuse
from torch_accy.lowering.kernels import kernel_step
from torch_accy.lowering.legality import broken_rule
from torch_accy.lowering.plan import AnyTemplate, CallStep, KernelStep, Plan, Step
from torch_accy.lowering.sharing import share_launches
from torch_accy.lowering.splitting import split_reductions
from torch_accy.lowering.tasks import find_tasks
from torch_accy.options import Options
from torch_accy.passes.attention import attend
from torch_accy.target import Target


def lower(graph: Graph, target: Target, options: Options) -> Plan:
    graph = split_reductions(attend(graph), target)
    tasks = find_tasks(graph, target)
    places = tasks.places
    returned = [places[x].buffer for x in graph.outputs if isinstance(x, Value)]
    steps: list[Step] = []
    for fused in fuse(tasks, target, options.work_limit):
        if isinstance(work := fused.work, Node):
            reads, writes, _ = footprint(work, tasks)
            steps.append(CallStep(work.origin, tuple(reads), tuple(writes), work))
            continue
        steps.append(step := kernel_step(work, fused, tasks, target, options.numerics))
        if rule := broken_rule(work):
            raise InvalidArtifact(f"{step.template.name} is no legal group: {rule}", step.origin)
    steps = share_launches(steps, target, graph.hints, returned)
    steps, lifetimes = plan_buffers(steps, returned, graph.hints)
    return Plan(graph, target, places, tuple(_with_equal_kernels_merged(steps)), lifetimes)


def _with_equal_kernels_merged(steps: list[Step]) -> list[Step]:
    known: dict[AnyTemplate, AnyTemplate] = {}
    return [
        replace(step, template=known.setdefault(step.template, step.template))
        if isinstance(step, KernelStep)
        else step
        for step in steps
    ]
