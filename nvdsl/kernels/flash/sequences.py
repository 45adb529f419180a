"""Where a batch's sequences lie: one to a matrix, packed end to end, or in pages.

Kernels see every array as [matrices, heads, rows, d]. Whatever offsets, lengths and page numbers
the device holds, the rows that these classes give are inside the arrays.
"""

from __future__ import annotations

from typing import NamedTuple, cast

import nvdsl as nv

LONGEST = 2**29  # of lengths and windows, so that sums of a few fit in 32 bits
_CHUNK = 8  # elements that a thread copies at once


class Sequence(NamedTuple):
    """Query i is row `query_start + i`, and lines up with key `i + shift`."""

    query_start: nv.Integer
    queries: nv.Integer
    key_start: nv.Integer
    keys: nv.Integer
    shift: nv.Integer


def _cast(number: nv.Integer, dtype: nv.DType) -> nv.Integer:
    return number if nv.is_constant(number) else cast("nv.Number", number).astype(dtype)


def as_i32(number: nv.Integer) -> nv.Integer:
    return _cast(number, nv.i32)


def clamped(number: nv.Integer, low: nv.Integer, high: nv.Integer) -> nv.Integer:
    """As an i32, however wide `number` is."""
    return as_i32(nv.minimum(nv.maximum(number, low), high))


def unsigned_divmod(a: nv.Integer, b: nv.Integer | nv.Divisor) -> tuple[nv.Integer, nv.Integer]:
    """Of numbers that are not negative, which need no correction towards the floor."""
    both: tuple[nv.Integer, nv.Integer]
    both = b.divmod(a) if isinstance(b, nv.Divisor) else divmod(_cast(a, nv.u32), _cast(b, nv.u32))
    return as_i32(both[0]), as_i32(both[1])


def matrix_of(array: nv.Array, batch: nv.Integer) -> nv.Integer:
    """An array of one matrix serves every sequence."""
    return nv.minimum(batch, as_i32(array.shape[0]) - 1)


class Dense:
    """Each sequence fills its own matrix, and the first query lines up with the first key."""

    def __init__(self, out: nv.Array, k: nv.Array) -> None:
        self.count = as_i32(out.shape[0])
        self._sequence = Sequence(0, as_i32(out.shape[2]), 0, as_i32(k.shape[2]), 0)

    def at(self, batch: nv.Integer) -> Sequence:
        return self._sequence


class Packed:
    """All sequences lie in one matrix. The queries are each one's last tokens.

    A start that is below an earlier one counts as that one, so no row has two writers.
    """

    def __init__(
        self, q: nv.Array, k: nv.Array, query_starts: nv.Array, key_starts: nv.Array
    ) -> None:
        self.count = as_i32(query_starts.shape[0]) - 1
        self._queries, self._keys = (query_starts, q.shape[2]), (key_starts, k.shape[2])

    def query_start(self, batch: nv.Integer, earlier: nv.Integer) -> nv.Integer:
        """`earlier` is the start of the sequence before."""
        starts, total = self._queries
        return clamped(starts[batch], earlier, total)

    def key_start(self, batch: nv.Integer, earlier: nv.Integer) -> nv.Integer:
        starts, total = self._keys
        return clamped(starts[batch], earlier, total)

    def before_first(self) -> Sequence:
        return Sequence(self.query_start(0, 0), 0, self.key_start(0, 0), 0, 0)

    def following(self, batch: nv.Integer, before: Sequence) -> Sequence:
        """Sequence number `batch`, from the one before it."""
        query_start, key_start = before.query_start + before.queries, before.key_start + before.keys
        queries = self.query_start(batch + 1, query_start) - query_start
        keys = self.key_start(batch + 1, key_start) - key_start
        return Sequence(query_start, queries, key_start, keys, keys - queries)

    def used_rows(self) -> tuple[nv.Integer, nv.Integer]:
        """The first row of queries that a sequence has, and the end. A whole warp calls it."""
        first = end = self.query_start(0, 0)
        for batch in nv.range(nv.lane_id(), self.count + 1, 32, unroll=1):
            end = self.query_start(batch, end)
        return first, nv.warp_reduce(end, max)


class Paged:
    """Each matrix of the keys is a page, and a row of `table` lists a sequence's pages.

    The queries are each sequence's last tokens.
    """

    def __init__(
        self, k: nv.Array, table: nv.Array, lengths: nv.Array, queries: nv.Integer
    ) -> None:
        self.count, self.queries = as_i32(table.shape[0]), as_i32(queries)
        self._table, self._lengths = table, lengths
        self.pages, self.page_size = k.shape[0], int(k.shape[2])
        self._columns = as_i32(table.shape[1])
        self.capacity = self._columns * self.page_size

    def at(self, batch: nv.Integer) -> Sequence:
        length = clamped(self._lengths[batch], 0, LONGEST)
        keys = nv.minimum(length, self.capacity)
        return Sequence(0, self.queries, 0, keys, length - self.queries)

    def page(self, batch: nv.Integer, key: nv.Integer) -> nv.Integer:
        """The table's entry for a key, which may be any number: see `exists`."""
        column = unsigned_divmod(key, self.page_size)[0]
        return self._table[batch, nv.minimum(column, self._columns - 1)]

    def row(self, key: nv.Integer) -> nv.Integer:
        return unsigned_divmod(key, self.page_size)[1]

    def exists(self, page: nv.Integer) -> bool | nv.Number:
        return (page >= 0) & (page < self.pages)

    def first_new_key(self, sequence: Sequence, new: nv.Array) -> nv.Integer:
        return sequence.shift + sequence.queries - as_i32(new.shape[2])

    def append(
        self,
        pool: nv.Array,
        new: nv.Array,
        matrix: tuple[nv.Integer, nv.Integer],
        thread: nv.Integer,
        threads: nv.Integer,
    ) -> None:
        """Some `threads` copy a batch and head of `new` to the end of that sequence."""
        batch, head = matrix
        sequence, chunks = self.at(batch), int(new.shape[3]) // _CHUNK
        for chunk in nv.range(thread, as_i32(new.shape[2]) * chunks, threads, unroll=1):
            token, column = chunk // chunks, chunk % chunks * _CHUNK
            key = self.first_new_key(sequence, new) + token
            data = new[batch, head, token, column : column + _CHUNK].load()
            if 0 <= key < sequence.keys:
                page = self.page(batch, key)
                if self.exists(page):
                    pool[page, head, self.row(key), column : column + _CHUNK] = data


Sequences = Dense | Packed | Paged
