"""Whatever a user calls a tensor or a file stays text in the generated code."""

import ast

import pytest
import torch

from torch_accy.errors import Origin

TEXTS = [
    'x"""\nraise SystemExit("ran")\n"""',
    "a\rraise SystemExit\x0c\x00\\",
    "'); raise SystemExit #",
    "coding: rot13",
    "模型 \N{LINE SEPARATOR}\N{RIGHT-TO-LEFT OVERRIDE}",
    "9" * 300,
    *("", "lambda", "tl", "triton", "libdevice", "range", "block", "args", "stream", "allocate"),
]


@pytest.mark.parametrize("text", TEXTS, ids=lambda text: ascii(text[:12]))
def test_names_of_tensors_files_and_ops(accy, text):
    def build(g, table, index):
        table.name = index.name = text
        g.origin = Origin(text, 3, text)
        return [g.reduce("sum", g.gather(table, [index]), [1])]

    table, index = accy.whole(9), accy.whole(4, 5, low=0, high=9, dtype=torch.int64)
    (got,) = accy.run_graph(accy.graph(build, table, index), table, index)
    assert torch.equal(got, table[index].sum(1))
    (launch,) = accy.launches
    assert not any(isinstance(node, ast.Raise) for node in ast.walk(ast.parse(launch.source.text)))
    assert launch.source.name.isascii()
    assert "__assertfail" in launch.cubin.ptx


def test_a_users_own_file_and_argument_names(accy):
    source = "def function(tl, stream):\n    return (tl + stream['\"\\n)']).softmax(1)"
    exec(compile(source, '/models/a"""\nraise SystemExit\n#.py', "exec"), scope := {})
    x = accy.randn(3, 8)
    got = accy.compile(scope["function"])(x, {'"\n)': x * 2})
    torch.testing.assert_close(got, (x * 3).softmax(1))
    assert len(accy.launches) == 1
