"""Softmax and the norms are one launch, read each row once and move it in 128-bit accesses."""

import pytest
import torch
import torch.nn.functional as F

ROWS = 2


def softmax(x):
    return x.softmax(-1)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def add_rms_norm(x, residual, weight):
    h = x + residual
    return h, F.rms_norm(h, h.shape[-1:], weight, 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("columns", [768, 1000, 4096, 5120, 16384])
@pytest.mark.parametrize(
    ("function", "matrices", "vectors"), [(softmax, 1, 0), (layer_norm, 1, 2), (add_rms_norm, 2, 1)]
)
def test_one_launch_one_read_and_wide_accesses(accy, function, matrices, vectors, columns, dtype):
    rows = [accy.randn(ROWS, columns, dtype=dtype) for _ in range(matrices)]
    weights = [accy.randn(columns, dtype=dtype) for _ in range(vectors)]
    (launch,) = accy.check(function, *rows, *weights)
    assert launch.reads_once(*rows)
    assert launch.access_bits("ld") == launch.access_bits("st") == {128}
    assert launch.cubin.spill_bytes == 0


@pytest.mark.parametrize(("function", "vectors"), [(softmax, 0), (layer_norm, 2)])
def test_one_graph_serves_every_row_length(accy, function, vectors):
    compiled, launches = accy.compile(function, dynamic=True), {}
    for columns, offset in [(1000, 0), (8, 0), (4096, 0), (70_000, 0), (4096, 1), (1001, 0)]:
        x = accy.randn(ROWS * columns + offset)[offset:].view(ROWS, columns).detach()
        weights = [accy.randn(columns) for _ in range(vectors)]
        with torch.compiler.set_stance("fail_on_recompile" if launches else "default"):
            (launches[columns, offset],) = accy.check(function, x, *weights, compiled=compiled)

    aligned = launches[4096, 0]
    assert aligned.reads_once(*(x for x in aligned.tensors[:-1] if x.dim() == 2))
    assert aligned.access_bits("ld") == aligned.access_bits("st") == {128}
    assert launches[4096, 1].access_bits("ld") == {32}
    assert 128 in launches[1001, 0].access_bits("ld")
    assert launches[8, 0].schedule.rows > 1
    assert launches[70_000, 0].schedule.looped


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("columns", [1001, 1026, 2047])
def test_rows_of_odd_length_are_wide_between_their_ends(accy, columns, dtype):
    x = accy.randn(9, columns, dtype=dtype)  # a row starts at every place within a quad
    (launch,) = accy.check(softmax, x)
    assert launch.reads_once(x)
    assert 128 in launch.access_bits("ld") & launch.access_bits("st")
