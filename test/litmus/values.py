"""Values that nothing wrote, and indices that leave their axis"""

import nvdsl as nv
from nvdsl import tile

from .harness import BOX, OnCard, litmus, one_kernel

UNDEFINED = (nv.MemoryAccessError, nv.KernelError)


@litmus(UNDEFINED, r"zeroed=True")
def unwritten_scratch(trial, broken):
    """Atomics add to scratch memory that was never cleared"""
    totals = nv.scratch(len(trial.data), nv.i32, zeroed=not broken)
    trial.launch(lambda me: _add(totals, me), threads=32)
    trial.launch(lambda me: me.expect(totals[me.team] == 32))


def _add(totals, me):
    nv.atomic_add(totals, me.team, 1)


def _read_past_what_was_written(me, cells, broken):
    for i in nv.range(me.data[0] + (15 if broken else 16), unroll=1):
        cells[i] = me.tick
    me.expect(cells[me.data[1] + 15] == me.tick)


@litmus(UNDEFINED)
@one_kernel()
def unwritten_local(me, broken):
    """A thread reads an element of its local array that it never wrote"""
    _read_past_what_was_written(me, nv.local(16, nv.i32), broken)


@litmus(UNDEFINED)
@one_kernel()
def unwritten_shared(me, broken):
    """The same in shared memory"""
    _read_past_what_was_written(me, nv.shared(16, nv.i32), broken)


@litmus(UNDEFINED, on_card=OnCard.ALONE)
@one_kernel(threads=32)
def shuffle_from_exited_lane(me, broken):
    """A minimum takes values from lanes that have exited"""
    if broken and me.id >= 20:
        return
    least = me.tick + me.id
    for distance in (16, 8, 4, 2, 1):
        least = nv.minimum(least, nv.shuffle_down(least, distance))
    if me.id == 0:
        me.expect(least == me.tick)


def _matrix(me):
    """Eight rows of ticks, with zeros all round them."""
    matrix = me.data[:256].reshape(16, 16)[:8, :8]
    matrix[:, :] = me.tick
    return matrix


@litmus(nv.MemoryAccessError)
@one_kernel()
def past_edge_transposed(me, broken):
    """A window hangs over its array, and is read through `.T`"""
    start = me.flags[0] + (6 if broken else 4)
    me.expect(_matrix(me)[:, start : start + 4].T[3, 0] == me.tick)


@litmus(nv.MemoryAccessError)
@one_kernel()
def past_edge_reshaped(me, broken):
    """A window hangs over its array, and is read through `reshape`"""
    start = me.flags[0] + (6 if broken else 4)
    me.expect(_matrix(me)[0][start : start + 4].reshape(2, 2)[1, 1] == me.tick)


@litmus(nv.MemoryAccessError, on_card=OnCard.ALONE)
@one_kernel()
def index_of_64_bits(me, broken):
    """An i64 index is 2³² too large, and nothing tests it"""
    index = me.flags[0].astype(nv.i64) + 2**32 + 3
    me.data[3] = me.tick
    if broken or index < len(me.data):
        me.expect(me.data[index] != me.tick)


@litmus(nv.MemoryAccessError)
def page_out_of_range(trial, broken):
    """A tile is loaded by TMA from a page that does not exist"""
    teams = len(trial.data)
    pages = nv.scratch((teams, 64, BOX // 4), nv.f32)

    def fill(me):
        for row in nv.range(64):
            pages[me.team, row, me.id] = 1.0

    def kernel():
        page = tile.shared((64, BOX // 4), nv.f32)
        number = nv.block_id.x + trial.flags[0, 0] + (teams if broken else 0)
        tile.copy(pages[number], page)
        if tile.load(page).registers()[0] != 1.0:
            nv.atomic_add(trial.faults, 0, 1)

    trial.launch(fill, threads=BOX // 4)
    kernel.__name__ = trial.label
    tile.kernel(grid=teams)(kernel)()


@litmus(nv.MemoryAccessError)
@one_kernel(threads=32)
def copy_past_edge(me, broken):
    """The valid part of a `cp.async` runs past the end of its row"""
    pieces, rows = nv.shared((32, 4), nv.i32), me.data.reshape(64, 64)
    rows[me.id, 62] = me.tick
    start = 60 + 4 * rows[me.id, 0]
    nv.copy_async(pieces[me.id], rows[:, :62][me.id, start : start + 4], valid=3 if broken else 2)
    nv.commit_copies()
    nv.wait_copies()
    me.expect(pieces[me.id, 2] == 0)
