"""Where fusion could let two uses of one value see it differently."""

import torch

from torch_accy.runtime import cubin


def test_a_value_that_is_stored_is_rounded_for_the_rest_of_its_kernel(accy):
    """Backward recomputes a softmax from the stored scores and the max that forward found."""

    def function(x, y):
        total = x + y
        return total, total - x

    x, y = (accy.randn(8, 256, dtype=torch.bfloat16) for _ in range(2))
    x = x * 100
    got = accy.compile(function)(x, y)
    assert len(accy.launches) == 1
    torch.testing.assert_close(got, function(x, y), rtol=0, atol=0)


def test_a_scaled_row_is_not_fused_into_the_subtraction_of_its_max(accy):
    x = torch.full((4, 256), torch.finfo(torch.float32).min, device=accy.device)
    (launch,) = accy.check(lambda x: (x * 0.3).softmax(-1), x)
    assert "sub.rn.f32" in cubin.build(launch.source, 90).ptx
