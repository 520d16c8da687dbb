"""Builds a `KernelSource` from the body of a kernel, and runs it."""

import textwrap

import torch

from torch_accy.artifact import KernelSource, Launch, Parameter
from torch_accy.runtime.interpreter import Interpreter

TYPES = {
    torch.bool: "i1",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
IMPORTS = (
    "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
)


def source(signature, body, helpers="", name="kernel", threads=128, **options):
    """`signature` reads like "x:*fp32:16 n:i32", where 16 is a `multiple_of`."""
    fields = [item.split(":") for item in signature.split()]
    parameters = tuple(Parameter(name, type, *map(int, rest)) for name, type, *rest in fields)
    header = f"@triton.jit\ndef {name}({', '.join(p.name for p in parameters)}):\n"
    body = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    text = f"{IMPORTS}{textwrap.dedent(helpers)}\n{header}{body}\n"
    return KernelSource(name, text, parameters, threads, **options)


def interpret(source, *tensors, sizes=(), scalars=(), blocks=1):
    kernel = Interpreter().kernel(lambda aligned, sizes: Launch(source, blocks))
    kernel(0, tensors, sizes, scalars)


def elementwise(expression, *inputs, dtype=None):
    """Interprets an expression of `a`, `b` and `c`, whose length is a power of two."""
    out = torch.empty(inputs[0].shape, dtype=dtype or inputs[0].dtype)
    named = dict(zip("abc", inputs, strict=False))
    signature = " ".join(f"{n}_ptr:*{TYPES[x.dtype]}" for n, x in {**named, "out": out}.items())
    lines = [
        f"i = tl.arange(0, {out.numel()})",
        *(f"{name} = tl.load({name}_ptr + i)" for name in named),
        f"tl.store(out_ptr + i, {expression})",
    ]
    interpret(source(signature, "\n".join(lines)), *inputs, out)
    return out


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


COPY = source(
    "x:*fp32 out:*fp32 n:i32",
    """
    i = tl.program_id(0) * 8 + tl.arange(0, 8)
    tl.store(out + i, tl.load(x + i, i < n), i < n)
    """,
)

GATHER = source(
    "index:*i64 table:*fp32 out:*fp32 rows:i32 n:i32",
    """
    i = tl.arange(0, 4)
    row = tl.load(index + i, i < n)
    inside = (row >= 0) & (row < rows)
    tl.device_assert(inside | (i >= n), "model.py:3: index out of range")
    tl.store(out + i, tl.load(table + row, inside & (i < n)), i < n)
    """,
    has_checks=True,
)

SOFTMAX = source(
    "x:*bf16:16 out:*bf16:16 rows:i32 columns:i32:8",
    """
    row = tl.program_id(0) * 2 + tl.arange(0, 2)[:, None]
    column = tl.arange(0, 1024)[None, :]
    live = (row < rows) & (column < columns)
    v = tl.load(x + row * columns + column, live).to(tl.float32)
    e = libdevice.exp(v - tl.reduce(tl.where(live, v, float("-inf")), 1, maximum)[:, None])
    y = e / tl.sum(tl.where(live, e, 0.0), 1)[:, None]
    tl.store(out + row * columns + column, y.to(tl.bfloat16), live)
    """,
    helpers="""
    @triton.jit
    def maximum(a, b):
        return tl.maximum(a, b, tl.PropagateNan.ALL)
    """,
)
