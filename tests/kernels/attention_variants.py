"""Attention as people write it, in plain PyTorch. Each variant takes q, k, v and its extras."""

import math
from math import inf

import torch
import torch.nn.functional as F

WINDOW = 40


def positions(q, k):
    return tuple(torch.arange(x.shape[-2], device=x.device) for x in (q, k))


def distance(q, k):
    i, j = positions(q, k)
    return i[:, None] - j


def scores(q, k):
    return q @ k.mT / math.sqrt(q.shape[-1])


def scaled(q, k, v):
    return scores(q, k).softmax(-1) @ v


def causal(q, k, v):
    return scores(q, k).masked_fill(distance(q, k) < 0, -inf).softmax(-1) @ v


def causal_by_tril(q, k, v):
    keep = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril()
    return scores(q, k).masked_fill(~keep, -inf).softmax(-1) @ v


def soft_capped(q, k, v):
    capped = (2 * torch.tanh(scores(q, k) / 2)).masked_fill(distance(q, k) < 0, -inf)
    wide = torch.promote_types(v.dtype, torch.float32)
    return capped.softmax(-1, dtype=wide).to(v.dtype) @ v


def sliding_window(q, k, v):
    behind = distance(q, k)
    return torch.where((behind >= 0) & (behind < WINDOW), scores(q, k), -inf).softmax(-1) @ v


def alibi(q, k, v):
    slopes = 0.5 ** torch.arange(3, 3 + q.shape[1], device=q.device, dtype=q.dtype)
    return (scores(q, k) - slopes[:, None, None] * distance(q, k).abs()).softmax(-1) @ v


def learned_bias(q, k, v, bias):
    return (scores(q, k) + bias).softmax(-1) @ v


def relative_bias(q, k, v, table):
    return (scores(q, k) + table[:, distance(q, k).clamp(-8, 8) + 8]).softmax(-1) @ v


def padded(q, k, v, lengths):
    is_padding = positions(q, k)[1] >= lengths[:, None, None, None]
    return scores(q, k).masked_fill(is_padding, torch.finfo(q.dtype).min).softmax(-1) @ v


def documents(q, k, v, ids):
    same = ids[:, None, : q.shape[-2], None] == ids[:, None, None, :]
    return scores(q, k).masked_fill(~same, -inf).softmax(-1) @ v


def grouped_queries(q, k, v):
    k, v = (x[:, :1].repeat_interleave(q.shape[1], 1) for x in (k, v))
    mask = torch.full((q.shape[2], k.shape[2]), -inf, dtype=q.dtype, device=q.device).triu(1)
    weights = (torch.einsum("bhid,bhjd->bhij", q, k) * 0.2 + mask).softmax(-1)
    return torch.einsum("bhij,bhjd->bihd", weights, v).flatten(2)


def cross(q, k, v, projection):
    return scaled(q, k @ projection, v.sin())


def by_hand(q, k, v):
    s = scores(q, k)
    terms = (s - s.amax(-1, keepdim=True)).exp()
    return (terms / terms.sum(-1, keepdim=True)) @ v


def dropped(q, k, v):
    return F.dropout(scores(q, k).softmax(-1), 0.25) @ v


VARIANTS = (
    *(scaled, causal, causal_by_tril, soft_capped, sliding_window, alibi, learned_bias),
    *(relative_bias, padded, documents, grouped_queries, cross, by_hand),
)


def arguments(
    variant,
    device,
    dtype=torch.float32,
    queries=131,
    keys=149,
    head=24,
    value_head=None,
    grad=True,
    batch=2,
):
    """The default lengths are primes, so only a matrix of scores has a multiple of both."""

    def leaf(*shape, scale=1):
        return (torch.randn(shape, device=device) * scale).to(dtype).requires_grad_(grad)

    extras = {
        learned_bias: lambda: [leaf(2, queries, keys)],
        relative_bias: lambda: [leaf(2, 17)],
        padded: lambda: [torch.tensor([keys // (1 + 2 * n) for n in range(batch)], device=device)],
        documents: lambda: [torch.arange(batch * keys, device=device).view(-1, keys) // 50],
        cross: lambda: [leaf(head, head, scale=head**-0.5)],
    }
    sides = (queries, head), (keys, head), (keys, value_head or head)
    return [*(leaf(batch, 2, *side) for side in sides), *extras.get(variant, list)()]
