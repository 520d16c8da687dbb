"""Flattens a group's axes into rows and columns. Columns are what is near in memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from torch_accy.ir.sizes import Size, product
from torch_accy.lowering.groups import Group
from torch_accy.lowering.index import Axis, Index, unflatten

Kind = Literal["elementwise", "row", "column", "row_with_sums"]

QUAD_BYTES = 16
_WIDEST_QUAD = 8  # more would spread a warp's loads of the wider dtypes too far apart
_SHORTEST_TILE_SIDE = 8


@dataclass(frozen=True)
class Domain:
    """All that a schedule depends on, but for the values of symbolic sizes."""

    kind: Kind
    rows: Size
    columns: Size
    quad: int  # values in one 128-bit access
    parts: int | None = None  # of a split reduction, each of `chunk` elements
    chunk: Size = None

    @property
    def row(self) -> Axis:
        return Axis(self.rows, "row")

    @property
    def column(self) -> Axis:
        return Axis(self.columns, "col")

    @property
    def reduced(self) -> Axis:
        """The axis along which reductions and scans run, column sums aside."""
        return self.row if self.kind == "column" else self.column


@dataclass(frozen=True)
class Arrangement:
    domain: Domain
    row_axes: list[Axis]
    column_axes: list[Axis]

    def substitution(self) -> dict[Axis, Index]:
        """Each of the group's axes as a digit of the row or the column."""
        values: dict[Axis, Index] = {}
        for whole, axes in (self.domain.row, self.row_axes), (self.domain.column, self.column_axes):
            digits = unflatten(Index.of(whole), tuple(axis.size for axis in axes))
            values.update(zip(axes, digits, strict=True))
        return values


def arrange(group: Group) -> Arrangement:
    order = group.memory_order
    split, parts, chunk = next(iter(group.splits), (None, None, None))
    reduced = next(iter(group.reduced_sets), split)
    kind: Kind
    if reduced is None:
        kind, (rows, columns) = "elementwise", _tiled(group)
    else:
        kept = [axis for axis in order if axis not in reduced]
        along = [axis for axis in order if axis in reduced]
        for position in group.scan_positions:
            along = group.order_of(position)
        if split is not None and group.reduced_sets:
            kind, rows, columns = "row_with_sums", kept, along
        elif kept and along and order[-1] not in reduced:
            kind, rows, columns = "column", along, kept
        else:
            kind, rows, columns = "row", kept, along
    sizes = (product(axis.size for axis in axes) for axes in (rows, columns))
    return Arrangement(Domain(kind, *sizes, _quad(group), parts, chunk), rows, columns)


def _tiled(group: Group) -> tuple[list[Axis], list[Axis]]:
    """No rows if the large accesses agree on the fastest axis; else rows that suit a second one."""
    order = group.memory_order
    for access in group.largest_accesses:
        theirs = group.order_of(access.offset)
        if 2 * access.elements < group.points or not theirs or order[-1] not in theirs[:-1]:
            continue
        columns = order[order.index(theirs[-1]) + 1 :]
        rows = [axis for axis in order if axis not in columns]
        rows.sort(key=lambda axis: theirs.index(axis) if axis in theirs else -1)
        if min(group.count(rows), group.count(columns)) >= _SHORTEST_TILE_SIDE:
            return rows, columns
    return [], order


def _quad(group: Group) -> int:
    """By the narrowest dtype among the accesses that cover most of the domain."""
    most = max(access.elements for access in group.largest_accesses)
    widths = [a.buffer.dtype.itemsize for a in group.largest_accesses if 2 * a.elements >= most]
    return min(QUAD_BYTES // min(widths), _WIDEST_QUAD)
