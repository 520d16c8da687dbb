from collections import Counter

import torch

_LEFT_TO_LIBRARIES = ("aten::mm", "aten::addmm", "aten::bmm", "aten::_scaled_dot_product_")
# These return memory that exists or is not yet written, or only read a number.
_NO_COMPUTING = {
    f"aten::{name}"
    for name in """
    empty empty_like empty_strided new_empty new_empty_strided resize_ result_type lift_fresh
    view _unsafe_view reshape _reshape_alias view_as flatten unflatten as_strided as_strided_ alias
    detach detach_ expand expand_as permute transpose t squeeze unsqueeze select slice narrow split
    split_with_sizes chunk unbind to type_as contiguous dropout item _local_scalar_dense is_nonzero
    linear matmul scaled_dot_product_attention resolve_conj resolve_neg
    """.split()
}


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def profiled(fn):
    """What `fn()` returns, and the ATen ops that computed something, matmuls and attention aside.

    An op that another computing op calls is a part of that one.
    """
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = fn()

    def computing(event):
        if event.name.startswith(_LEFT_TO_LIBRARIES):
            return
        if event.name.startswith("aten::") and event.name not in _NO_COMPUTING:
            yield event.name
            return
        for child in event.cpu_children:
            yield from computing(child)

    roots = (event for event in profile.events() if event.cpu_parent is None)
    return result, Counter(name for event in roots for name in computing(event))
