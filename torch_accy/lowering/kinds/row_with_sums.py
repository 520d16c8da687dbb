"""The row pipeline over many rows, with column sums: a norm's whole backward pass in one read."""

from __future__ import annotations

from torch_accy.kernel.builder import named
from torch_accy.kernel.ir import Var
from torch_accy.lowering.kinds.frame import Frame, Span
from torch_accy.lowering.kinds.pipeline import Reduction, hold, loop_with_states
from torch_accy.lowering.kinds.reductions import Along
from torch_accy.lowering.kinds.stages import Stage, stages_of
from torch_accy.lowering.kinds.tile import Results, Tile
from torch_accy.lowering.roots import part_axis


def build(frame: Frame) -> None:
    body, domain = frame.body, frame.domain
    assert domain.parts is not None
    part, down = part_axis(domain.parts), Along(frame, domain.row)
    spans = {part: Span(named(frame.block, "part")), domain.column: frame.whole_span(domain.column)}
    sums: list[Reduction] = []
    per_row = []
    for stage in stages_of(body):
        sums += (Reduction(down, n) for n in stage.reductions if part in body[n].axes)
        reductions = [n for n in stage.reductions if part not in body[n].axes]
        per_row.append(Stage(reductions, [e for e in stage.effects if part not in e.axes]))

    def step(span: Span, states: list[list[Var]]) -> list[list[Var]]:
        *early, last = per_row
        tile = hold(frame, {**spans, domain.row: span}, early)
        after = [total.step(state, tile) for total, state in zip(sums, states, strict=True)]
        tile.perform(last.effects)
        return after

    bounds = frame.part_bounds(domain.row, frame.block)
    states = loop_with_states(down, bounds, [total.start() for total in sums], step)
    results: Results = {}
    for total, state in zip(sums, states, strict=True):
        total.record(results, total.algebra.finish(state))
    Tile(frame, spans, results).perform([effect for effect in body.effects if part in effect.axes])
