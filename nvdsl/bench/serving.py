"""`varlen_attention` and `paged_attention`, against the peers of `attention`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from nvdsl import kernels
from nvdsl.bench import peers
from nvdsl.bench.case import OURS, Case

_TOLERANCE = 1e-2
_PAGE = 16


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def ragged_case(lengths: Sequence[int], heads: int, kv_heads: int, d: int, causal: bool) -> Case:
    """cuDNN, through torch, takes the sequences one at a time."""
    starts = [0, *accumulate(lengths)]

    def arguments() -> tuple[Tensor, ...]:
        q, (k, v) = _random(starts[-1], heads, d), _random(2, starts[-1], kv_heads, d)
        return q, k, v, torch.tensor(starts, device="cuda", dtype=torch.int32), torch.empty_like(q)

    def peer(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, out: Tensor) -> Tensor:
        for start, end in pairwise(starts):
            rows, keys, values = (x[None, start:end].transpose(1, 2) for x in (q, k, v))
            out[start:end] = peers.cudnn_attention(rows, keys, values, causal)[0].transpose(0, 1)
        return out

    def ours(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, out: Tensor) -> Tensor:
        return kernels.varlen_attention(q, k, v, offsets, offsets, causal, out=out)

    def reference(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, out: Tensor) -> Tensor:
        first = [x[: lengths[0], :1].transpose(0, 1).double() for x in (q, k, v)]
        exact = torch.nn.functional.scaled_dot_product_attention(*first, is_causal=causal)
        return exact.transpose(0, 1)

    name = f"Attention on {len(lengths)} sequences of {min(lengths)} to {max(lengths)}"
    return Case(
        f"{name}, {heads} heads on {kv_heads} of {d}, {'causal' if causal else 'full'}",
        4 * heads * d * sum(n * n for n in lengths) / (2 if causal else 1),
        "TFLOP/s",
        arguments,
        {"cuDNN": peer, OURS: ours},
        reference,
        _TOLERANCE,
        optional=peers.ragged_flash_attentions(causal, max(lengths)),
        group="attention, ragged",
    )


def paged_case(batches: int, length: int, heads: int = 32, kv_heads: int = 8, d: int = 128) -> Case:
    """The peers read the same keys and values from a cache without pages."""

    def arguments() -> tuple[Tensor, ...]:
        q, cache = _random(batches, heads, 1, d), _random(2, batches, kv_heads, length, d)
        table = torch.randperm(batches * length // _PAGE, device="cuda")
        pools = cache.new_empty((2, len(table), _PAGE, kv_heads, d))
        pools[:, table] = cache.transpose(2, 3).reshape(pools.shape)
        lengths = torch.full((batches,), length, device="cuda", dtype=torch.int32)
        return q, *cache, *pools, table.view(batches, -1).int(), lengths, torch.empty_like(q)

    def ours(q: Tensor, k: Tensor, v: Tensor, *rest: Tensor) -> Tensor:
        k_pages, v_pages, table, lengths, out = rest
        cache = k_pages, v_pages, table, lengths
        kernels.paged_attention(q.transpose(1, 2), *cache, out=out.transpose(1, 2))
        return out

    def reference(*given: Tensor) -> Tensor:
        first = [x[:1, :1].double() for x in given[:3]]
        return torch.nn.functional.scaled_dot_product_attention(*first)

    unpaged = {
        name: lambda q, k, v, *rest, call=call: call(q, k, v, rest[-1])
        for name, call in peers.flash_attentions(causal=False).items()
    }
    return Case(
        f"Attention {batches}x{heads}x{length}x{d}, in pages of {_PAGE}, {kv_heads} KV heads",
        2 * batches * kv_heads * length * d * torch.bfloat16.itemsize,
        "TB/s",
        arguments,
        {"cuDNN": lambda q, k, v, *_: peers.cudnn_attention(q, k, v), OURS: ours},
        reference,
        _TOLERANCE,
        0.92,
        optional=unpaged,
        group="attention, paged",
    )


def cases() -> Iterator[Case]:
    mixed = [1500, 90, 4096, 700, 2311, 33, 3000, 1024, 260, 1800, 512, 1058]
    yield ragged_case(mixed, 32, 8, 128, causal=True)
    yield ragged_case([100 + 37 * i % 400 for i in range(64)], 16, 16, 64, causal=False)
    for batches, length in ((32, 4096), (1, 8192)):
        yield paged_case(batches, length)
