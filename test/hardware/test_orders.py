"""Orders and scopes, the grid's barrier, constant arrays and residency."""

import re

import numpy as np
import pytest

import nvdsl as nv
from nvdsl.core import residency

SCOPES = {"block": "cta", "cluster": "cluster", "gpu": "gpu", "system": "sys"}


def ptx_of(body, dtype=np.int32, **options):
    @nv.jit
    def f(x):
        nv.kernel(**{"grid": 2, "block": 32, "cluster": 2} | options)(body)(x)

    return f.compile(np.zeros(8, dtype)).ptx


def ordered(ptx):
    """The instructions that have an order, without their state space and type."""
    found = re.findall(r"\b((?:atom|red|ld|st|fence|membar|mbarrier)\.[\w.:]+)", ptx)
    words = {"relaxed", "acquire", "release", "acq_rel", "sc", *SCOPES.values(), "gl"}
    kept = [[w for i, w in enumerate(x.split(".")) if not i or w in words] for x in found]
    return [".".join(x) for x in kept if len(x) > 1]


@pytest.mark.parametrize("scope", SCOPES)
def test_each_order_and_scope_reaches_the_ptx(scope):
    orders = "relaxed", "acquire", "release", "acq_rel"

    def body(x):
        for order in orders:
            x[4] = nv.atomic_add(x, 0, 1, order=order, scope=scope)
            x[5] = nv.atomic_exchange(x, 0, 1, order=order, scope=scope)
            x[6] = nv.atomic_compare_exchange(x, 0, 1, 2, order=order, scope=scope)
        for order in "relaxed", "acquire":
            x[7] = nv.atomic_load(x, 1, order=order, scope=scope)
        for order in "relaxed", "release":
            nv.atomic_store(x, 2, 1, order=order, scope=scope)
        nv.fence(scope, order="acq_rel")

    wanted = [f"atom.{order}" for order in orders for _ in range(3)]
    wanted += ["ld.relaxed", "ld.acquire", "st.relaxed", "st.release", "fence.acq_rel"]
    if scope == "gpu":
        wanted = wanted[2:]  # an `atom` that says nothing is relaxed, for the GPU
    assert ordered(ptx_of(body)) == [f"{name}.{SCOPES[scope]}" for name in wanted]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_atomics_on_floats_keep_their_order(dtype):
    def body(x):
        x[4] = nv.atomic_add(x, 0, 1, order="acq_rel")
        x[6] = nv.atomic_add(nv.shared(1, x.dtype), 0, 1, order="acq_rel", scope="gpu")
        if dtype is not np.float16:
            x[7] = nv.atomic_exchange(x, 2, 1, order="acq_rel")
            x[5] = nv.atomic_max(x, 1, 1, order="acq_rel")

    assert ordered(ptx_of(body, dtype)) == ["atom.acq_rel.gpu"] * (2 if dtype is np.float16 else 4)


@pytest.mark.parametrize("bounded", ["0", "1"])
def test_mbarriers_at_the_scope_of_the_cluster(bounded, monkeypatch):
    monkeypatch.setenv("NVDSL_BOUNDED_WAITS", bounded)

    def body(x):
        (bar,) = nv.Mbarriers(1)
        bar.init(96, predicate=nv.thread_id.x == 0)
        bar.arrive(peer=1 - nv.cluster_rank(), scope="cluster")
        bar.arrive(scope="cluster")
        bar.arrive(16, peer=0, scope="cluster")
        bar.try_wait(0, scope="cluster")

    found = [x for x in ordered(ptx_of(body)) if x.startswith("mbarrier")]
    assert found == ["mbarrier.release.cluster"] * 3 + ["mbarrier.acquire.cluster"]


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (lambda x: nv.atomic_store(x, 0, 1, order="acquire"), "relaxed, release, not 'acquire'"),
        (lambda x: nv.atomic_load(x, 0, order="release"), "relaxed, acquire, not 'release'"),
        (lambda x: nv.atomic_add(x, 0, 1, scope="cta"), "block, cluster, gpu, system, not 'cta'"),
        (lambda x: nv.fence(order="relaxed"), "seq_cst, acq_rel, not 'relaxed'"),
        (lambda x: nv.Mbarriers(1)[0].try_wait(0, scope="gpu"), "block, cluster, not 'gpu'"),
        (lambda x: nv.sync_grid(), r"cooperative=True"),
    ],
)
def test_what_has_no_meaning_is_refused(body, said):
    with pytest.raises(nv.TraceError, match=said):
        ptx_of(body)


@nv.jit
def rotate(x, *, grid, cluster=1, block=32, shared=4):
    @nv.kernel(grid=grid, block=block, cluster=cluster, smem=shared, cooperative=True)
    def kernel():
        mine, t = nv.block_id.x + nv.grid_dim.x * nv.block_id.y, nv.thread_id.x
        for _ in nv.range(3):
            taken = x[(mine + 1) % len(x), 31 - t]
            nv.sync_grid()
            x[mine, t] = taken
            nv.sync_grid()

    kernel()


@pytest.mark.parametrize(("grid", "cluster"), [((1, 1), 1), ((5, 1), 1), ((4, 2), 2)])
def test_sync_grid(device, grid, cluster):
    x = np.arange(np.prod(grid) * 32, dtype=np.int32).reshape(-1, 32)
    wanted = np.roll(x, -3, axis=0)[:, ::-1]
    rotate(x, grid=grid, cluster=cluster)
    np.testing.assert_array_equal(x, wanted)


def test_a_grid_that_cannot_be_resident_is_refused(device):
    blocks = nv.multiprocessors() + 1
    x = np.ones((blocks, 32), np.int32)
    with pytest.raises(nv.LimitError, match=f"{blocks} blocks.* holds {blocks - 1}"):
        rotate(x, grid=blocks, shared=200_000)


@pytest.mark.parametrize(
    ("threads", "shared", "registers", "blocks"),
    [(32, 0, 16, 32), (1024, 0, 32, 2), (1024, 0, 33, 1), (384, 0, 168, 1), (128, 115_712, 32, 2)]
    + [(128, 115_713, 32, 1), (96, 0, 200, 2)],
)
def test_blocks_on_a_multiprocessor(threads, shared, registers, blocks):
    assert min(residency.block_limits(threads, shared, registers).values()) == blocks


# What `cuOccupancyMaxActiveClusters` gave on an H200, for clusters of 2 to 16 blocks.
MEASURED = {
    1: [66, 39, 30, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7],
    2: [132, 79, 62, 47, 39, 32, 30, 23, 21, 16, 16, 14, 14, 14, 14],
    3: [198, 124, 92, 69, 62, 47, 45, 37, 30, 28, 28, 23, 21, 21, 21],
    32: [528, 327, 248, 193, 163, 139, 124, 102, 88, 81, 74, 67, 65, 58, 58],
}


def test_the_simulator_holds_as_many_clusters_as_a_card():
    sizes = range(2, 17)
    for blocks_per_sm, clusters in MEASURED.items():
        assert [residency.resident_clusters(size, blocks_per_sm) for size in sizes] == clusters
    assert [nv.multiprocessors(cluster=size) // size for size in sizes] == MEASURED[1]


def test_constant_arrays_are_marked():
    @nv.jit
    def f(w, v, out):
        tma = nv.TMA((32,), v)

        @nv.kernel(grid=1, block=32, early_launch=True, constant=[w, tma])
        def kernel():
            weight = w[nv.thread_id.x]
            nv.wait_for_previous_kernel()
            out[nv.thread_id.x] = weight

        kernel()

    w, v, out = np.arange(96, dtype=np.float32).reshape(3, 32).copy()
    f(w, v, out)
    np.testing.assert_array_equal(out, w)
    (compiled,) = f.compile(w, v, out).kernels
    marks = [(each.kind, each.constant, each.written) for each in compiled._kernel.parameters]
    assert sorted(marks) == [
        ("array", False, True),
        ("array", True, False),
        ("tensor_map", True, False),
    ]
    assert compiled.cubin


def test_a_second_role_synchronises_before_it_sets_registers(device):
    @nv.jit
    def f(out):
        @nv.kernel(grid=1, block=384)
        def kernel():
            with nv.Warpgroup(0, 40):
                pass
            with nv.Warpgroup(128, 232, count=2):
                pass
            with nv.Warpgroup(0, 168, count=3):
                out[nv.thread_id.x] = 1

        kernel()

    f(out := np.zeros(384, np.int32))
    assert out.all()
    steps = re.findall(r"setmaxnreg\.(\w+)|(bar)(?:rier)?\.(?:cta\.)?sync", f.compile(out).ptx)
    assert sorted("".join(step) for step in steps) == ["bar", "dec", "dec", "dec", "inc", "inc"]
