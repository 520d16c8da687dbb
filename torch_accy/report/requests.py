"""The bytes that a kernel's blocks ask for, counting again what several of them read.

Caches serve most of what exceeds the distinct bytes. A guarded access counts as if its guard always
held, and an atomic counts as a load and a store.
"""

import math
from collections.abc import Iterator

from torch_accy.ir.sizes import Hints, ceil_div, hint
from torch_accy.lowering.body import Load, Output
from torch_accy.lowering.index import Axis
from torch_accy.lowering.kinds.stages import stages_of
from torch_accy.lowering.plan import AnyTemplate
from torch_accy.lowering.roots import PART
from torch_accy.lowering.template import Template


def requested_bytes(template: AnyTemplate, sizes: Hints) -> int | None:
    """None where data or a mask decides how far a block walks: segments and matrix products."""
    if any(piece.body.bounds or piece.domain.products for piece in template.pieces):
        return None
    return sum(sum(_accesses(piece, sizes)) for piece in template.pieces)


def _accesses(template: Template, sizes: Hints) -> Iterator[int]:
    body, domain = template.body, template.domain
    schedule = template.variant(True, [hint(size, sizes) for size in template.sizes])[0].schedule
    extents, parts = schedule.extents(domain), hint(domain.parts or 1, sizes)
    split = domain.row if domain.kind == "row_with_sums" else domain.reduced

    def elements(axes: frozenset[Axis]) -> int:
        """Those along `axes`, once for each block that lies beside another along other axes."""
        beside = (axis for axis in domain.tiled_axes if axis not in axes)
        tiles = math.prod(ceil_div(hint(axis.size, sizes), extents[axis]) for axis in beside)
        own = math.prod(hint(axis.size, sizes) for axis in axes - {PART})
        return own * tiles * (1 if split in axes else parts)

    passes = [set(stage.reached(body)) for stage in stages_of(body, domain.reduced)]
    for number in body.live:
        op, _, dtype, axes = body[number]
        if isinstance(op, Load):
            walks = schedule.looped and domain.reduced in axes
            times = sum(number in reached for reached in passes) if walks else 1
            yield times * elements(axes) * dtype.itemsize
    for effect in body.effects:
        if isinstance(effect, Output):
            times = 2 if effect.combine else 1
            yield times * elements(effect.axes) * template.dtypes[effect.slot].itemsize
