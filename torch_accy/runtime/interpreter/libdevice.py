"""Stand-ins for the functions of CUDA's libdevice."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import triton.language as tl

from torch_accy.errors import InvalidArtifact
from torch_accy.runtime.interpreter.borrowed import borrow
from torch_accy.runtime.interpreter.builder import Lanes
from torch_accy.runtime.interpreter.memory import Array
from torch_accy.runtime.interpreter.values import SEMANTIC, Value

_IN_NUMPY: dict[str, Callable[..., Array]] = {
    "acos": np.arccos,
    "acosh": np.arccosh,
    "asin": np.arcsin,
    "asinh": np.arcsinh,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "atanh": np.arctanh,
    "ceil": np.ceil,
    "copysign": np.copysign,
    "cos": np.cos,
    "cosh": np.cosh,
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "floor": np.floor,
    "fmod": np.fmod,
    "hypot": np.hypot,
    "sub_rn": np.subtract,
    "log": np.log,
    "log10": np.log10,
    "log1p": np.log1p,
    "log2": np.log2,
    "nextafter": np.nextafter,
    # Given one exponent for all lanes, numpy turns a power of 0.5 into a square root.
    "pow": lambda x, y: np.power(x, y.copy()),
    "rint": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "sinh": np.sinh,
    "sqrt": np.sqrt,
    "tan": np.tan,
    "tanh": np.tanh,
    "trunc": np.trunc,
}
_IN_TORCH = {
    "cyl_bessel_i0": torch.special.i0,
    "cyl_bessel_i1": torch.special.i1,
    "erf": torch.erf,
    "erfc": torch.erfc,
    "erfcx": torch.special.erfcx,
    "erfinv": torch.erfinv,
    "j0": torch.special.bessel_j0,
    "j1": torch.special.bessel_j1,
    "lgamma": torch.lgamma,
    "normcdfinv": torch.special.ndtri,
    "y0": torch.special.bessel_y0,
    "y1": torch.special.bessel_y1,
}


def _call(name: str, function: Callable[..., Array], *arguments: Any) -> Value:
    values = [SEMANTIC.to_tensor(argument) for argument in arguments]
    if len(values) == 2:
        values = list(SEMANTIC.broadcast_impl_value(*values))
    dtypes = [x.dtype for x in values]
    if set(dtypes) not in ({tl.float32}, {tl.float64}):
        raise InvalidArtifact(f"libdevice.{name} takes all fp32 or all fp64, not {dtypes}")
    return Value(Lanes(function(*(x.handle.data for x in values)), dtypes[0]), values[0].type)


STAND_INS = {
    **{name: partial(_call, name, f) for name, f in _IN_NUMPY.items()},
    **{name: partial(_call, name, partial(borrow, f)) for name, f in _IN_TORCH.items()},
}
