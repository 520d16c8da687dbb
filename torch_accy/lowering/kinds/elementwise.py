"""One tile to a block, and no traffic between its lanes. Scatters are of this kind too."""

from __future__ import annotations

from torch_accy.lowering.kinds.frame import Frame
from torch_accy.lowering.kinds.tile import Tile


def build(frame: Frame) -> None:
    row, column = frame.domain.row, frame.domain.column
    down, across = (frame.size(0), frame.block) if row.size == 1 else frame.split_block(column)
    spans = {row: frame.tile_span(row, down), column: frame.tile_span(column, across)}
    Tile(frame, spans).perform(frame.body.effects)
