"""A plan and the arguments of one run -> the steps that it launches."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from torch_accy import pipeline, torch_private
from torch_accy.failures import Stage
from torch_accy.ir import ops
from torch_accy.ir.graph import Value
from torch_accy.ir.sizes import Hints, hint
from torch_accy.ir.symbols import bindings
from torch_accy.lowering.memory import Buffer, Place
from torch_accy.lowering.plan import CallStep, KernelStep, Plan
from torch_accy.report.model import StepReport
from torch_accy.report.requests import requested_bytes
from torch_accy.report.traffic import Region, call_traffic
from torch_accy.runtime.executor import ALIGNMENT

_WORD_BYTES = 8


def sizes_of(plan: Plan, args: Sequence[Any]) -> Hints:
    """The symbols' values in this run, where the arguments tell; else those that were traced."""
    sizes = dict(plan.graph.hints)
    for binding in bindings(plan.graph):
        arg = args[binding.position]
        found = arg if binding.part == "value" else getattr(arg, binding.part)(binding.dim)
        if type(found) is int:
            sizes[binding.symbol] = found
    return sizes


def given_tensors(plan: Plan, args: Sequence[Any]) -> dict[Buffer, Tensor]:
    pairs = zip(plan.graph.inputs, args, strict=True)
    return {plan.places[x].buffer: arg for x, arg in pairs if isinstance(x, Value) and x.type}


class Steps:
    """Describes the runs of one plan."""

    def __init__(self, plan: Plan, stage: Stage) -> None:
        self._plan, self._stage = plan, stage
        self._chooser = functools.cache(pipeline.chooser)
        kernels = [step for step in plan.steps if isinstance(step, KernelStep)]
        self._templates = list(dict.fromkeys(step.template for step in kernels))
        self._writers = {buffer: step.template.name for step in kernels for buffer in step.writes}

    def launched(self, args: Sequence[Any], sizes: Hints) -> Iterator[StepReport]:
        given = given_tensors(self._plan, args)
        misaligned = {buffer for buffer, x in given.items() if _address(x) % ALIGNMENT}
        for step in self._plan.steps:
            if isinstance(step, KernelStep):
                aligned = not any(buffer.memory in misaligned for buffer in step.tensors)
                yield from self._kernel(step, aligned, sizes)
            elif isinstance(step, CallStep) and step.call.kind != "host":
                yield self._call(step, sizes)

    def _kernel(self, step: KernelStep, aligned: bool, sizes: Hints) -> Iterator[StepReport]:
        template = step.template
        values = tuple(hint(size, sizes) for size in template.sizes)
        number = self._templates.index(template)
        with self._stage("kernel", f"kernel({number}, {aligned}, {values})"):
            launch = self._chooser(template)(aligned, values)
        if launch.blocks and (table := launch.table):
            size = _WORD_BYTES * (len(table.words) + len(table.offsets))
            yield StepReport("upload", f"table of {template.name}", (), step.origin.location, size)
        if launch.blocks:
            yield StepReport(
                template.kind,
                template.name,
                tuple(dict.fromkeys(origin.op for origin in step.origins if origin.op)),
                step.origin.location,
                step.bytes,
                launch,
                self._plan.target,
                tuple((self._writers.get(other, "a kernel"), why) for other, why in step.apart),
                requested_bytes=requested_bytes(template, sizes),
            )

    def _call(self, step: CallStep, sizes: Hints) -> StepReport:
        call, places = step.call, self._plan.places
        operands = [_region(places[x], sizes) for x in step.node.operands]
        args, kwargs = torch_private.tree_map_only(
            ops.Operand, lambda operand: operands[operand.number], (call.args, call.kwargs)
        )
        results = [_region(buffer.whole, sizes) for buffer in step.writes]
        read, written = call_traffic(call.target, args, kwargs, results)
        moved, location = read.total() + written.total(), step.origin.location
        return StepReport(call.kind, call.name, (call.name,), location, moved, reason=call.reason)


def _region(place: Place, sizes: Hints) -> Region | None:
    if place.type is None:
        return None
    shape, strides = ([hint(size, sizes) for size in x] for x in (place.shape, place.strides))
    offset = hint(place.offset, sizes)
    return Region.of(place.buffer.memory, offset, shape, strides, place.type.dtype)


def _address(x: Tensor) -> int:
    """A storage that does not exist is taken to be aligned, as the allocator's are."""
    if x.is_meta or isinstance(x, torch_private.FakeTensor):
        return int(x.storage_offset()) * x.element_size()
    return x.data_ptr()
