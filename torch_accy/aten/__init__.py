"""What each ATen op means in the accy graph. Importing a family registers its rules."""

from torch_accy.aten import (  # noqa: F401
    activations,
    bags,
    creation,
    foreach,
    fractional,
    indexing,
    movement,
    normalisation,
    pointwise,
    pooling,
    products,
    random,
    redraw,
    reductions,
    sampling,
    scatter,
    special,
)
