"""Keeps attention's scores out of memory: backward recomputes them from each row's statistics."""

import operator
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor, fx

from torch_accy.aten.products import MATMUL
from torch_accy.aten.registry import aten, find_rule
from torch_accy.aten.traced import example_of, obstacle
from torch_accy.joint import flash
from torch_accy.joint.axes import COPIES, RESHAPES, is_transpose, upstream
from torch_accy.joint.edit import (
    Emitter,
    argument,
    backward_nodes,
    calls_to,
    equal,
    is_kept,
    never_recompute,
    never_save,
    operand,
    usual,
    usual_bytes,
)
from torch_accy.joint.scores import Scores, find_scores, tensor_of
from torch_accy.joint.strides import same_layout
from torch_accy.target import LAUNCH_SECONDS, TENSOR_CORE_ARCH, Target

_NOT_RECOMPUTED = (aten.cumsum.default, aten.sum.dim_IntList, aten.mean.dim, aten.amax.default)
_SECONDS_FOR_EACH_POSITION = 0.5e-6 / 64  # that a block is taken to walk
_PASSES = 12  # over scores that are stored, forward and backward


def fuse_attention(graph: fx.Graph, device: torch.device, target: Target) -> None:
    if target.arch < TENSOR_CORE_ARCH:
        return
    taken: set[fx.Node] = set()
    peaks = calls_to(graph, aten.amax.default)
    backward = backward_nodes(graph) if peaks else set()
    for peak in peaks:
        if operand(peak) in taken or obstacle(example_of(peak), device):
            continue
        opened = {} if peak in backward else _open_biased_products(operand(peak))
        if (
            (scores := find_scores(peak, backward))
            and taken.isdisjoint(scores.axes)
            and _suits(scores, backward, target)
        ):
            taken.update(scores.axes)
            if not (flash.has_flash(device) and flash.leave_to(scores, peak, backward, target)):
                _mark(scores, backward)
        else:  # stored, a product that is not yet scaled might overflow
            for old, new in opened.items():
                new.replace_all_uses_with(old)
    if peaks:
        graph.eliminate_dead_code()


def _open_biased_products(x: fx.Node) -> dict[fx.Node, fx.Node]:
    """Spells out each `baddbmm` that leads to `x`. Returns what stands for each."""
    rank, opened = example_of(x).dim(), {}
    for node, _ in list(upstream(x, rank - 1)) if rank else ():
        if node.target is not aten.baddbmm.default:
            continue
        emit, alpha, beta = Emitter(node), argument(node, "alpha"), argument(node, "beta")
        new = emit(aten.mul.Tensor, emit(aten.bmm.default, *node.args[1:]), alpha)
        if beta != 0:  # else even a NaN in the bias is ignored
            new = emit(aten.add.Tensor, new, emit(aten.mul.Tensor, operand(node), beta))
        if same_layout(example_of(new), example_of(node)):
            node.replace_all_uses_with(new)
            opened[node] = new
    return opened


def _suits(scores: Scores, backward: set[fx.Node], target: Target) -> bool:
    nodes = scores.axes
    if any(is_kept(node) or tensor_of(node).dtype == torch.float64 for node in nodes):
        return False
    if any(operand(node, n) in nodes for node in scores.sources for n in (0, 1)):
        return False
    if not _trains(scores, backward):
        return True
    # Backward has a block walk each side whole. Few, narrow matrices would leave the card idle.
    matrices = example_of(scores.sources[0])
    walking = max(map(usual, matrices.shape[-2:])) * _SECONDS_FOR_EACH_POSITION
    storing = _PASSES * (usual_bytes(matrices) / target.bandwidth + LAUNCH_SECONDS)
    return walking < storing and all(queries is not None for queries, _ in nodes.values())


def _trains(scores: Scores, backward: set[fx.Node]) -> bool:
    return any(user in backward for node in scores.axes for user in node.users)


def _mark(scores: Scores, backward: set[fx.Node]) -> None:
    for node in scores.reductions:
        if node in backward:
            _sum_over_the_head(node, scores, backward)
        else:
            never_recompute(node)
    if _trains(scores, backward):
        never_save(*(node for node in _with_masks(scores) if node not in backward))
    roles = {node: ("left", "right")[side] for node, side in scores.contractions.items()}
    for node, role in (dict.fromkeys(scores.sources, "scores") | roles).items():
        node.target, node.args = MATMUL, (*node.args, role)


def _with_masks(scores: Scores) -> Iterable[fx.Node]:
    """The scores, and the masks and biases that are as large as one head's, made from less."""
    node, axes = next(iter(scores.axes.items()))
    pairs = 1
    for axis in axes:
        pairs *= usual(tensor_of(node).shape[axis or 0])
    nodes = list(scores.axes)
    seen = set(nodes)
    for node in nodes:
        for x in () if node in scores.sources else node.all_input_nodes:
            large = isinstance(example_of(x), Tensor) and usual(example_of(x).numel()) >= pairs
            if x not in seen and large and _is_recomputable(x):
                seen.add(x)
                nodes.append(x)
    return nodes


def _is_recomputable(node: fx.Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    cheap = find_rule(node.target) is not None and node.target not in (*_NOT_RECOMPUTED, MATMUL)
    return cheap and not is_random and not is_kept(node)


def _sum_over_the_head(total: fx.Node, scores: Scores, backward: set[fx.Node]) -> None:
    """`sum(P * (dO @ V.T))` over the keys is `sum(dO * (P @ V))` over the head: no pass at all."""
    x = operand(total)
    if total.target != aten.sum.dim_IntList or total.args[1] not in (
        [-1],
        [example_of(x).dim() - 1],
    ):
        return
    factors = _factors(x)
    for source in (node for node in scores.sources if node in backward and factors[node] == 1):
        gradient, transposed = operand(source), operand(source, 1)
        for output in (node for node in scores.contractions if node not in backward):
            if (
                is_transpose(transposed, operand(output, 1))
                and _factors(operand(output)) + Counter([source]) == factors
                and equal(example_of(source).numel(), example_of(x).numel())
            ):
                emit = Emitter(total)
                terms = emit(
                    aten.mul.Tensor, *(emit.cast(y, torch.float32) for y in (gradient, output))
                )
                sums = emit(aten.sum.dim_IntList, terms, [-1])
                shape = [
                    *emit.shape(x)[:-1],
                    *[1] * (example_of(total).dim() == example_of(x).dim()),
                ]
                sums = emit.cast(emit(aten.view.default, sums, shape), example_of(total).dtype)
                total.replace_all_uses_with(sums)
                return


def _factors(node: fx.Node) -> Counter[object]:
    """What a node is a product of, casts and reshapes aside."""
    first = node.args[0] if node.args else None
    if not isinstance(first, fx.Node):
        return Counter([node])
    same_size = node.target is aten.expand.default and equal(
        example_of(node).numel(), example_of(first).numel()
    )
    if same_size or (node.target in (*COPIES, *RESHAPES) and example_of(node).is_floating_point()):
        return _factors(first)
    if node.target is aten.mul.Tensor:
        other = node.args[1]
        return _factors(first) + (
            _factors(other) if isinstance(other, fx.Node) else Counter([other])
        )
    if node.target is operator.getitem and first.target is aten.native_dropout.default:
        return _factors(operand(first)) + Counter([first]) if node.args[1] == 0 else Counter([node])
    if node.target is aten.native_dropout_backward.default and operand(node, 1).args:
        return _factors(first) + Counter([operand(node, 1).args[0]])
    return Counter([node])
