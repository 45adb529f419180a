"""`paged_attention`, against float64."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import nvdsl as nv
from nvdsl.kernels import paged_attention
from nvdsl.kernels.flash import tilings

from .attention_reference import GUARD, compare, examples, reference, shrink_the_card


class Cache:
    """Shuffled pages that hold NaN past each length, where the table holds wild numbers.

    Each sequence's last `new` tokens are yet to be appended.
    """

    def __init__(self, lengths, page_size, d=40, kv_heads=1, new=0, capacity=0, index=np.int32):
        rng, batch = np.random.default_rng(0), len(lengths)
        used = -(np.array(lengths) // -page_size)
        self.lengths, pages = np.array(lengths, index), iter(rng.permutation(used.sum() + 1))
        wild = [-1, 0, used.sum() + 1, np.iinfo(index).max, np.iinfo(index).min]
        columns = max(used.max() + 1, capacity // page_size)
        self.table = rng.choice(wild, (batch, columns)).astype(index)
        self.pools = np.full((2, used.sum() + 1, page_size, kv_heads, d), np.nan, bfloat16)
        self.filled = self.pools.copy()
        self.new = rng.standard_normal((2, batch, new, kv_heads, d)).astype(bfloat16)
        self.tokens = [rng.standard_normal((2, n, kv_heads, d)).astype(bfloat16) for n in lengths]
        for i, (length, tokens) in enumerate(zip(lengths, self.tokens, strict=True)):
            self.table[i, : used[i]] = [next(pages) for _ in range(used[i])]
            old, (columns, rows) = max(length - new, 0), divmod(np.arange(length), page_size)
            self.filled[:, self.table[i, columns], rows] = tokens
            self.pools[:, self.table[i, columns[:old]], rows[:old]] = tokens[:, :old]
            self.new[:, i, new - (length - old) :] = tokens[:, old:]

    def queries(self, count, group=2):
        _, batch, _, kv_heads, d = self.new.shape
        shape = (batch, count, group * kv_heads, d)
        return np.random.default_rng(1).standard_normal(shape).astype(bfloat16)

    def attend(self, q, **options):
        if self.new.size:
            options |= {"k_new": self.new[0], "v_new": self.new[1]}
        lse = np.full((len(q), q.shape[2], q.shape[1]), GUARD, np.float32)
        return paged_attention(q, *self.pools, self.table, self.lengths, lse=lse, **options), lse

    def check(self, q, **options):
        out, lse = self.attend(q, **options)
        for i, (k, v) in enumerate(self.tokens):
            result, *inputs = (x.swapaxes(0, 1) for x in (out[i], q[i], k, v))
            compare(result, lse[i], reference(*inputs, True, shift=len(k) - q.shape[1], **options))
        np.testing.assert_array_equal(self.pools.view("u2"), self.filled.view("u2"))
        return out


LENGTHS = st.lists(st.integers(0, 300), min_size=3, max_size=3)


@pytest.mark.parametrize("page_size", [16, pytest.param(3, marks=pytest.mark.slow)])
@examples(2)
@given(LENGTHS, st.integers(1, 8), st.integers(0, 400))
@example([300, 0, 2], 3, 400)
def test_decoding_with_an_append(device, monkeypatch, page_size, lengths, queries, left):
    shrink_the_card(monkeypatch, 4)
    cache = Cache(lengths, page_size, new=queries)
    cache.check(cache.queries(queries), window=(left, None))


@pytest.mark.parametrize("short", [0, pytest.param(30, marks=pytest.mark.slow)])
def test_teams_share_out_unequal_lengths(device, monkeypatch, short):
    """The table has room for long sequences. There may be more than a warp has lanes."""
    shrink_the_card(monkeypatch, 4)
    cache = Cache([1, 400, 0, *[1] * short, 130], 16, new=1, capacity=2**16)
    first = cache.check(cache.queries(1), window=(2**20, None))
    monkeypatch.setenv("NVDSL_SIM_SEED", "1")
    np.testing.assert_array_equal(cache.check(cache.queries(1), window=(2**20, None)), first)


def test_many_queries(device, monkeypatch):
    monkeypatch.setattr(tilings, "is_decoding", lambda *_: False)
    shrink_the_card(monkeypatch, 3)
    cache = Cache([270, 0, 17], 24, new=70, index=np.int64)
    cache.check(cache.queries(70), softcap=4.0)


def test_without_queries_it_only_appends(device):
    cache = Cache([40, 2], 5, new=3)
    cache.check(cache.queries(0))


def test_missing_pages_hold_zeros_and_wild_lengths_stay_inside(device, monkeypatch):
    shrink_the_card(monkeypatch, 4)
    cache, options = Cache([70, 20, 20], 16, new=1), {"window": (2**20, None)}
    for column, page in ((1, -1), (4, 2**30)):
        cache.filled[:, cache.table[0, column]] = cache.pools[:, cache.table[0, column]]
        cache.table[0, column], cache.tokens[0][:, 16 * column : 16 * column + 16] = page, 0
    cache.check(cache.queries(1), **options)
    cache.lengths[:] = [2**31 - 1, -(2**31), -1]
    out, _ = cache.attend(cache.queries(1), **options)
    assert (out[1:] == 0).all()
    np.testing.assert_array_equal(cache.pools.view("u2"), cache.filled.view("u2"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k_pages": np.zeros((2, 16, 1, 48), bfloat16)}, "k_pages has the shape"),
        ({"v_pages": np.zeros((2, 8, 1, 40), bfloat16)}, "v_pages has the shape"),
        ({"v_pages": np.zeros((2, 16, 1, 41), bfloat16)[..., 1:]}, "v_pages .* never copied"),
        ({"page_table": np.zeros((2, 2), "i4")}, "page_table has the shape"),
        ({"lengths": np.zeros(1, "u1")}, "lengths has the dtype u8"),
        ({"k_new": np.zeros((1, 1, 1, 40), bfloat16)}, "only one of k_new and v_new"),
        (dict.fromkeys(["k_new", "v_new"], np.zeros((1, 1, 2, 40), bfloat16)), "k_new has the"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    cache, names = Cache([5], 16), ("q", "k_pages", "v_pages", "page_table", "lengths")
    given = cache.queries(1), *cache.pools, cache.table, cache.lengths
    with pytest.raises(nv.ArgumentError, match=message):
        paged_attention(**dict(zip(names, given, strict=True)) | changes)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("page_size", "d", "queries"),
    [
        (1, 128, 1),
        (16, 128, 1),
        (16, 64, 1),
        (8, 256, 2),
        (100, 96, 7),
        (256, 128, 4),
        (16, 128, 200),
    ],
)
def test_long_sequences(page_size, d, queries):
    for lengths in ([3000], np.random.default_rng(0).integers(0, 1500, 40), [20000, 5, 0, 900]):
        cache = Cache(lengths, page_size, d, kv_heads=2, new=queries)
        first = cache.check(cache.queries(queries, group=4))
        np.testing.assert_array_equal(cache.attend(cache.queries(queries, group=4))[0], first)


@pytest.mark.gpu
@pytest.mark.parametrize(("page_size", "queries"), [(16, 1), (4, 1), (16, 200)])
def test_one_graph_serves_changing_lengths_in_a_pool_past_32_bits(page_size, queries):
    torch = pytest.importorskip("torch")
    options = {"device": "cuda", "dtype": torch.bfloat16}
    pages, tokens = (2**31 + 2**22) // (page_size * 256), 512
    pool = torch.empty((pages, page_size, 2, 128), **options)
    k_pages, v_pages = pool[:, :, :1], pool[:, :, 1:]
    table = (pages - 1 - torch.arange(tokens // page_size, device="cuda")).int()[None]
    pool[table[0].long()] = torch.randn((tokens // page_size, page_size, 2, 128), **options)
    q, new = torch.randn((1, queries, 4, 128), **options), torch.randn((2, 1, 1, 1, 128), **options)
    lengths = torch.full((1,), 300, device="cuda", dtype=torch.int32)

    def step():
        return paged_attention(q, k_pages, v_pages, table, lengths, k_new=new[0], v_new=new[1])

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()
    for length in (301, 512, 77):
        lengths.fill_(length)
        graph.replay()
        k, v = pool[table[0].long()].view(tokens, 2, 1, 128)[:length].unbind(1)
        assert torch.equal(k[-1], new[0, 0, 0]) and torch.equal(v[-1], new[1, 0, 0])
        result, *inputs = (
            x.transpose(0, 1).float().cpu().numpy().astype(bfloat16) for x in (out[0], q[0], k, v)
        )
        compare(result, None, reference(*inputs, True, shift=length - queries))
