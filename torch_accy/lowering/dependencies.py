"""The order that groups and calls must keep, and merging two of them without breaking it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from torch_accy.ir import ops
from torch_accy.ir.graph import Node, Value
from torch_accy.lowering.groups import Group
from torch_accy.lowering.memory import Buffer, Place

Work = Group | Node  # a node is a call


def reads_of(work: Work, places: Mapping[Value, Place]) -> list[Buffer]:
    if isinstance(work, Group):
        return [read.buffer for read in work.reads]
    return [places[operand].buffer for operand in work.operands]


def writes_of(work: Work, places: Mapping[Value, Place]) -> list[Buffer]:
    if isinstance(work, Group):
        return [write.buffer for write in work.writes]
    return [places[result].buffer for result in work.results]


@dataclass(eq=False)
class Unit:
    work: Work
    position: int
    # Dicts stand in for sets, so that every run visits them in the same order.
    before: dict[Unit, None] = field(default_factory=dict)
    after: dict[Unit, None] = field(default_factory=dict)

    def follow(self, earlier: Iterable[Unit | None]) -> None:
        for unit in earlier:
            if unit is not None and unit is not self:
                self.before[unit] = unit.after[self] = None


class Order:
    """An acyclic graph of units, whose positions are always a topological order."""

    def __init__(self, works: Iterable[Work], places: Mapping[Value, Place]) -> None:
        units = [Unit(work, position) for position, work in enumerate(works)]
        self.units = dict.fromkeys(units)
        writers = {buffer: unit for unit in units for buffer in writes_of(unit.work, places)}
        readers: dict[Buffer, list[Unit]] = defaultdict(list)
        for unit in units:
            for buffer in reads_of(unit.work, places):
                unit.follow([writers.get(buffer)])
                for shared in (buffer, *buffer.views):
                    readers[shared].append(unit)
        for buffer, unit in writers.items():
            if buffer.replaces:
                unit.follow([writers.get(buffer.replaces), *readers[buffer.replaces]])
        _order_effects(units)
        self._renumber()

    def sorted(self) -> list[Unit]:
        return sorted(self.units, key=lambda unit: unit.position)

    def _renumber(self) -> None:
        """Keeps program order, but for a unit that has to wait for a later one."""
        waiting = {unit: len(unit.before) for unit in self.units}
        reached, position = set(), 0
        for unit in self.units:
            reached.add(unit)
            ready = [] if waiting[unit] else [unit]
            while ready:
                done = ready.pop()
                done.position, position = position, position + 1
                for later in done.after:
                    waiting[later] -= 1
                    if not waiting[later] and later in reached:
                        ready.append(later)
        assert position == len(self.units), "the tasks of a graph depend on each other in a cycle"

    def between(self, first: Unit, second: Unit, limit: int) -> tuple[list[Unit], list[Unit]] | str:
        """Of the units between two, those that the second needs and those that need the first."""
        needed = self._reach(second, "before", first, limit)
        if needed is not None and any(first in unit.before for unit in needed):
            return "a third step has to run between them"
        needing = needed if needed is None else self._reach(first, "after", second, limit)
        if needed is None or needing is None:
            return "they are too far apart"
        return needed, needing

    def _reach(
        self, start: Unit, way: Literal["before", "after"], end: Unit, limit: int
    ) -> list[Unit] | None:
        low, high = sorted((start.position, end.position))
        found: dict[Unit, None] = {}
        pending = [start]
        while pending:
            for unit in getattr(pending.pop(), way):
                if low < unit.position < high and unit not in found:
                    found[unit] = None
                    pending.append(unit)
            if len(found) > limit:
                return None
        return sorted(found, key=lambda unit: unit.position)

    def merge(
        self, first: Unit, second: Unit, group: Group, needed: list[Unit], needing: list[Unit]
    ) -> Unit:
        """Only the units that `between` found move, and only to each other's positions."""
        merged = Unit(group, 0)
        positions = sorted(unit.position for unit in (first, second, *needed, *needing))
        del positions[len(needed) + 1]
        for unit, position in zip((*needed, merged, *needing), positions, strict=True):
            unit.position = position
        for old in (first, second):
            del self.units[old]
            for unit in old.before:
                del unit.after[old]
            for unit in old.after:
                del unit.before[old]
        self.units[merged] = None
        merged.follow(unit for unit in (*first.before, *second.before) if unit in self.units)
        for unit in (*first.after, *second.after):
            if unit in self.units:
                unit.follow([merged])
        return merged


def _order_effects(units: list[Unit]) -> None:
    """Once a call has defined a size, all that follows waits for it and for the checks on it."""
    ordered = barrier = None
    since_barrier: list[Unit] = []
    has_defined_size = False
    for unit in units:
        unit.follow([barrier, ordered if has_defined_size else None])
        if isinstance(unit.work, Node) and isinstance(call := unit.work.op, ops.Call):
            if call.effect != "none" or call.binds:
                unit.follow([ordered])
                ordered, has_defined_size = unit, has_defined_size or bool(call.binds)
            if call.effect == "barrier":
                unit.follow(since_barrier)
                barrier, since_barrier = unit, []
        since_barrier.append(unit)
