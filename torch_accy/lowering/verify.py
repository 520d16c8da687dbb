"""Checks a plan for what the interpreter, which runs one thread at a time, could never show."""

from __future__ import annotations

from torch_accy.errors import InvalidArtifact
from torch_accy.ir.graph import Value
from torch_accy.lowering.body import Load, Output
from torch_accy.lowering.memory import Buffer
from torch_accy.lowering.plan import KernelStep, Plan, Step


def verify_plan(plan: Plan) -> None:
    contents: dict[Buffer, Buffer] = {}  # what each memory holds at this point

    def check_holds(buffer: Buffer, step: Step | None) -> None:
        unwritten = buffer.source in ("input", "constant") or 0 in buffer.whole.shape
        if contents.get(buffer.memory, buffer if unwritten else None) is not buffer:
            problem = "a buffer is read before it is written, or after it is overwritten"
            raise InvalidArtifact(problem, step.origin if step else None)

    for step in plan.steps:
        for buffer in (*step.reads, *(b.replaces for b in step.writes if b.replaces)):
            check_holds(buffer, step)
        contents.update((buffer.memory, buffer) for buffer in step.writes)
        if isinstance(step, KernelStep):
            _check_races(step)
    for output in plan.graph.outputs:
        if isinstance(output, Value):
            check_holds(plan.places[output].buffer, None)


def _check_races(step: KernelStep) -> None:
    """A kernel loads what it stores only at the very same offset, and stores each tensor once."""
    body = step.template.body
    stores: dict[int, Output] = {}
    for output in body.effects:
        if isinstance(output, Output) and stores.setdefault(output.slot, output) is not output:
            raise InvalidArtifact(f"{step.template.name} stores one tensor twice", step.origin)
    for load, *_ in map(body.__getitem__, body.live):
        if isinstance(load, Load) and (store := stores.get(load.slot)):
            if not store.overwrites or store.offset != load.offset or store.offset.data():
                problem = f"{step.template.name} loads what another of its threads may store"
                raise InvalidArtifact(problem, step.origin)
