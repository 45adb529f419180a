"""What the runtime asks of the driver. test_mock_driver.py starts these tests."""

import ctypes
import itertools
import os
import struct
import threading
import weakref
from collections import defaultdict
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from mlir.dialects import gpu as gpu_dialect

import nvdsl as nv
from nvdsl.call.jit import Jit, jit
from nvdsl.call.replay import replay
from nvdsl.core import dtypes
from nvdsl.core.errors import ArgumentError, DeadlockError, DeviceError, LimitError, SourceLine
from nvdsl.core.program import Parameter, Role, SharedBuffer
from nvdsl.runtime import devices
from nvdsl.runtime.cuda import driver as real_driver
from nvdsl.runtime.cuda import gpu
from nvdsl.runtime.cuda.sites import Site
from nvdsl.runtime.host import parameters
from nvdsl.runtime.libraries.adapters import at_address

from ..tile.kernels import one_block, running_sum, shifted
from . import mock_driver
from . import test_host_steps as steps
from .kernels import store
from .mock_driver import DeviceArray, Driver, current_stream, driver
from .programs import kernel_of, launch, launches_of, run
from .test_jit import count_calls

mock_driver.install(os.environ["MOCK_DRIVER"])

VECTOR = "memref<4xi32>"


@pytest.fixture(autouse=True)
def fresh_driver(monkeypatch):
    monkeypatch.setenv("NVDSL_DEVICE", "cuda")
    for log in (driver.launches, driver.tensor_maps, driver.waits):
        log.clear()
    yield
    assert not driver.live, "device memory leaked"
    assert not driver.contexts, "the thread's context was not restored"


@pytest.fixture
def restart():
    """Let the test change what the driver says about itself."""
    yield real_driver._start.cache_clear(), gpu.gpu.cache_clear()
    real_driver._start.cache_clear(), gpu.gpu.cache_clear()


def launch_vector(array, **fields):
    kernel = kernel_of(Parameter("array", dtypes.i32, 1, written=True), **fields)
    return run(f"%a: {VECTOR}", launch(f"%a : {VECTOR}"), array, kernel=kernel)


def test_copies_and_fills():
    steps.test_copies_follow_strides_and_write_only_the_view("cuda")
    steps.test_aliased_arguments_stay_aliased("cuda")
    for value in (np.int8(-3), ml_dtypes.bfloat16(1.5), np.float32(2.5), np.int64(2**40 + 7)):
        steps.test_memset_of_a_row("cuda", value)


def test_large_clusters_leave_multiprocessors_idle():
    assert [nv.multiprocessors(cluster=size) for size in (1, 2, 4, 8)] == [132, 132, 124, 120]


def test_parameter_bytes(monkeypatch):
    a, seen, sizes = DeviceArray(np.zeros(8, np.int32)[::-2]), [], [8, 8, 4, 4, 4, 4, 4, 1]
    kinds = [dtypes.index, dtypes.f32, dtypes.bool_]
    kernel = kernel_of(Parameter("array", dtypes.i32, 1), *[Parameter("scalar", k) for k in kinds])
    monkeypatch.setattr(driver, "on_launch", lambda get: seen.extend(map(get, range(8), sizes)))
    parameters = "%a: memref<4xi32, strided<[-2]>>, %n: index, %x: f32, %flag: i1"
    run(parameters, launch(parameters), a, -5, 0.5, True, kernel=kernel)
    pointer = a.data.ptr
    assert b"".join(seen) == struct.pack("<QQiiiif?", pointer, pointer, 0, 4, -2, -5, 0.5, True)


def test_tensor_maps_go_innermost_first_and_are_encoded_once():
    a = DeviceArray(np.zeros((24, 104), "f2")[:, :100])
    repeat = steps.run_tma(a, blocks=3, shared_bytes=1024)
    with real_driver.active(0):
        repeat()
    assert driver.tensor_maps == [(6, a.data.ptr, [100, 24], [208], [64, 8], 3, 0)]
    assert driver.launches[0].geometry == [3, 1, 1, 1, 1, 1, 1024]


@pytest.mark.parametrize(
    ("version", "images", "bit"), [(13_010, 7, 0), (13_010, 8, 1), (13_020, 7, 1)]
)
def test_im2col_maps_and_the_bit_for_large_arrays(monkeypatch, restart, version, images, bit):
    @jit
    def prefetch(x):
        tma = nv.Im2col(x, (24, 64), window=(3, 5), stride=(2, 3), padding=(1, (4, 2)))
        nv.kernel(grid=1, block=1)(lambda: tma.prefetch())()

    passed = []
    monkeypatch.setattr(Driver, "version", version)
    monkeypatch.setattr(driver, "on_launch", lambda get: passed.append(get(0, 128)))
    prefetch(DeviceArray(np.zeros((images, 8, 16, 64), "f2")))
    layout = [64, 16, 8, images], [128, 2048, 16_384]
    assert driver.tensor_maps == [(*layout, [-4, -1], [-2, -1], 64, 24, [1, 3, 2, 1])]
    assert int.from_bytes(passed[0], "little") == 2**1024 - 1 - (1 - bit << 85)


def test_the_stride_of_a_single_row_is_made_legal():
    steps.run_tma(DeviceArray(np.zeros((1, 100), "f2")))
    assert driver.tensor_maps[0][3] == [208]


@pytest.mark.parametrize("early", [False, True])
def test_a_repeat_follows_the_current_stream_and_never_waits(monkeypatch, early):
    repeat = launch_vector(DeviceArray(np.zeros(4, np.int32)), early_launch=early, shared_bytes=64)
    for stream in (0x5EED0, 0):
        monkeypatch.setattr(current_stream, "ptr", stream)
        with real_driver.active(0):
            repeat()
    assert [each.stream for each in driver.launches] == [0, 0x5EED0, 0]
    assert driver.launches[1].geometry == [1, 1, 1, 1, 1, 1, 64]
    assert driver.launches[1].attributes == ([(6, 1)] if early else [])
    assert not driver.waits


def test_a_graph_starts_a_kernel_early_only_after_one_that_may_allow_it(monkeypatch):
    @jit
    def allows(out):
        @nv.kernel(grid=1, block=1, early_launch=True)
        def kernel():
            nv.wait_for_previous_kernel()
            nv.allow_next_kernel()
            out[0] = 1

        kernel()

    monkeypatch.setattr(current_stream, "ptr", 0x5EED0)
    out = DeviceArray(np.zeros(4, np.int32))
    allows(out)
    monkeypatch.setattr(driver, "capturing", True)
    own, memset, plain = mock_driver.FUNCTION, mock_driver.MEMSET_NODE, 0xF0E
    for nodes in ([plain], [own], [plain, own], [memset], [], [plain, plain]):
        monkeypatch.setattr(driver, "last_nodes", nodes)
        allows(out)
        assert driver.launches[-1].attributes == ([] if set(nodes) == {plain} else [(6, 1)])


def test_a_thread_without_a_context_can_repeat():
    thread = threading.Thread(target=launch_vector(DeviceArray(np.zeros(4, np.int32))))
    thread.start()
    thread.join()
    assert len(driver.launches) == 2


def test_a_call_in_the_middle_of_another_has_buffers_of_its_own(monkeypatch):
    function, out, seen = jit(store), DeviceArray(np.zeros(1, np.int32)), []

    def interrupt(get):
        if value_of(get) == 1:
            function(out, 2)
        seen.append(value_of(get))

    def value_of(get):
        return int.from_bytes(get(place, 4), "little")

    (site,) = function._plan_call((out, 0), {}).build.routine.lowered.sites
    place = 0 if site.kernel.parameters[0].kind == "scalar" else 5
    function(out, 0)
    monkeypatch.setattr(driver, "on_launch", interrupt)
    function(out, 1)
    assert seen == [2, 1]


def test_out_of_memory_says_what_to_do(monkeypatch):
    monkeypatch.setattr(driver, "memory_limit", 100)
    a = np.zeros(4, np.int32)
    with pytest.raises(DeviceError, match="4,000 bytes for scratch.*empty_cache"):
        run(f"%a: {VECTOR}", steps.FILL + "%x = gpu.alloc () : memref<1000xi32>", a)
    assert not a.any()


def test_a_fault_is_an_exception_and_leaves_the_output_alone(monkeypatch):
    monkeypatch.setattr(driver, "sync_status", mock_driver.ILLEGAL_ADDRESS)
    a = np.zeros(4, np.int32)
    with pytest.raises(DeviceError, match="ILLEGAL_ADDRESS.*NVDSL_DEVICE=sim"):
        run(f"%a: {VECTOR}", steps.FILL, a)
    assert not a.any()


def test_host_arrays_cannot_be_captured(monkeypatch):
    monkeypatch.setattr(driver, "capturing", True)
    with pytest.raises(DeviceError, match="CUDA graph"):
        launch_vector(np.zeros(4, np.int32))


def test_mixed_devices_are_refused():
    a, parameters = np.zeros(4, np.int32), f"%a: {VECTOR}, %b: {VECTOR}"
    with pytest.raises(ArgumentError, match=r"args\[0\] is on the host but args\[1\] is on GPU 0"):
        run(parameters, "", a, DeviceArray(a))
    with pytest.raises(ArgumentError, match="GPU 0 but .* GPU 1"):
        run(parameters, "", DeviceArray(a), DeviceArray(a, device=1))


def test_the_simulator_mirrors_device_arrays(monkeypatch):
    monkeypatch.setenv("NVDSL_DEVICE", "sim")
    a, kind = np.zeros(8, np.int32), "memref<4xi32, strided<[2]>>"
    run(f"%a: {kind}", steps.FILL.replace(VECTOR, kind), DeviceArray(a[::2]))
    assert a.tolist() == [1, 0] * 4


def test_a_bounded_wait_is_reported_by_role_and_barrier(monkeypatch):
    def hang(get):
        record = at_address(int.from_bytes(get(5, 8), "little"), 4, (65, 8), (8, 1))
        assert not record.any()
        record[0, :2] = 3, 1
        record[1:4] = (
            [0, 64, 0, 0, 0, 0, 0, 0],
            [1, 72, 1, 130, 2, 0, 0, 1],
            [1, 72, 1, 160, 2, 0, 0, 1],
        )

    fields = {
        "waits": (SourceLine("k.py", 10), SourceLine("k.py", 20)),
        "roles": (Role("producer", 0, 1), Role("consumer", 1, 2)),
        "shared": (SharedBuffer("full", 64, 16, "mbarriers"),),
    }
    monkeypatch.setattr(driver, "on_launch", hang)
    with pytest.raises(DeadlockError) as caught:
        launch_vector(np.zeros(4, np.int32), **fields)
    lines = str(caught.value).splitlines()
    assert lines[1].startswith(
        "  consumer timed out waiting for full[1] to finish a phase of parity 1"
    )
    assert "thread 130 and 1 more" in lines[1]
    assert lines[4].startswith("  producer was waiting for full[0]")
    assert caught.value.line == SourceLine("k.py", 20)
    monkeypatch.setattr(driver, "on_launch", None)
    launch_vector(np.zeros(4, np.int32), **fields)


@pytest.mark.parametrize(
    ("fact", "value", "message"),
    [("version", 12_040, "CUDA 12.4.*upgrade"), ("capability", (8, 0), "8.0.*need Hopper")],
)
def test_an_unfit_machine_is_explained(restart, monkeypatch, capsys, fact, value, message):
    monkeypatch.setattr(Driver, fact, value)
    with pytest.raises(DeviceError, match=message):
        launch_vector(np.zeros(4, np.int32))
    monkeypatch.setenv("NVDSL_DEVICE", "auto")
    assert [devices.choose(None, to_run=True) for _ in range(2)] == [None, None]
    assert capsys.readouterr().err.count("running on the CPU simulator") == 1


def test_a_forked_child_is_told_to_spawn():
    launch_vector(np.zeros(4, np.int32))
    if not (child := os.fork()):
        try:
            devices.choose(None, to_run=True)
        except DeviceError as error:
            os._exit(0 if "spawn" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


SCALE = 2


def test_a_repeated_call_is_not_planned_again_until_something_changes(monkeypatch):
    plans = count_calls(monkeypatch, Jit, "_run")
    function, out = jit(lambda out, n: store(out, n * SCALE)), np.zeros(2, np.int32)
    for array, n in ((out[:1], 1), (out[:1], 1), (out[1:], 1), (out[:1], 2), (out[:1], 1)):
        function(DeviceArray(array), n)
    assert (len(plans), len(driver.launches)) == (1, 5)
    monkeypatch.setitem(globals(), "SCALE", 3)
    function(DeviceArray(out[:1]), 1)
    assert len(plans) == 2
    monkeypatch.setenv("NVDSL_DEVICE", "sim")
    function(DeviceArray(out[:1]), 1)
    assert out[0] == 3


def launched(monkeypatch, function, *args, **keywords):
    """The parameters' bytes and the geometry of a call's one launch."""
    planned = jit(function._function, dynamic=function._options[0])._plan_call(args, keywords)
    (site,), seen = planned.build.routine.lowered.sites, []
    sizes = parameters.sizes(site.kernel)
    monkeypatch.setattr(driver, "on_launch", lambda get: seen.extend(map(get, range(99), sizes)))
    function(*args, **keywords)
    return seen, driver.launches[-1].geometry


def test_bound_launches_equal_planned_ones(monkeypatch):
    def body(a, scale, nothing, pair, blocks):
        tma, (out, offset) = nv.TMA((8, 64), a), pair

        @nv.kernel(grid=blocks + nv.cdiv(a.shape[0], 8), block=1)
        def kernel():
            tma.prefetch()
            out[offset] = scale

        kernel()

    matrices, vectors = np.zeros((3, 40, 72), "f2"), np.zeros((3, 4), "f4")
    function, runs = jit(body, dynamic=True), count_calls(monkeypatch, Jit, "_run")
    cases = [(0, 8, 1.0, 0), (1, 9, 0.0, 3), (1, 9, -0.0, 3), (2, 1, 1e39, -1), (1, 40, 1.0, 2**31)]
    cases += [(2, 33, np.nan, 1), (0, 2, 3.0, 2**40)]
    for i, rows, scale, offset in cases:
        a, out = DeviceArray(matrices[i, :rows, : 64 + i]), DeviceArray(vectors[i, i:])
        args = a, scale, None, (out, offset), i
        fresh = jit(body, dynamic=True)
        assert launched(monkeypatch, function, *args) == launched(monkeypatch, fresh, *args)
    assert len(runs) == len(cases) + 2  # one for each width of `offset`
    monkeypatch.setattr(driver, "on_launch", None)
    driver.launches.clear()
    for a, blocks, message in [
        (matrices[0, :, 1:], 1, "2 bytes past"),
        (np.zeros((8, 68), "f2"), 1, "136-byte stride"),
        (matrices[0], -9, r"grid \(-4, 1, 1\)"),
    ]:
        with pytest.raises(LimitError, match=message):
            function(DeviceArray(a), 1.0, None, (out, 0), blocks)
    assert not driver.launches


@pytest.mark.parametrize("dynamic", [False, True, {"x": 0}, {"x": -1}])
def test_a_binding_serves_only_calls_that_would_get_its_trace(monkeypatch, dynamic):
    def body(x):
        aligned = x.measure()
        seen = x.static_shape, x.static_strides, x.dtype.name, aligned
        digest = int.from_bytes(repr(seen).encode()) % 1_000_003
        nv.kernel(grid=1 + digest, block=1)(lambda: None)()

    whole = np.zeros((8, 16), "f2")
    views = [whole, whole[:1], whole[:0], whole[:, :1], whole[1:, 1:], whole[:, ::2], whole[::-1]]
    views += [whole[:, :8], whole[:1, :8], whole.reshape(16, 8), whole.view("i2")]
    views += [each.T for each in views[:5]] + [whole[0], whole[:, 0], whole[:1, 0], whole[0, :3]]
    function, reference = jit(body, dynamic=dynamic), jit(body, dynamic=dynamic)
    monkeypatch.setattr("nvdsl.runtime.build.Build.functions", lambda *_: defaultdict(int))
    for view in views:
        function(DeviceArray(view))
    bindings = [each for kept in function._bindings.kept.values() for each in kept]
    for view in views:
        (expected,) = launches_of(reference._plan_call((DeviceArray(view),), {}))
        driver.launches.clear()
        assert [each for each in bindings if each((DeviceArray(view),), {})]
        assert {each.geometry[0] for each in driver.launches} == {expected.grid[0]}


def test_a_binding_tells_keywords_apart():
    function = jit(lambda out, *, c: nv.kernel(grid=len(repr(c)), block=1)(lambda: None)())
    out, items = DeviceArray(np.zeros(1, "i4")), [1]
    for c in [1, True, 1.0, 0.0, -0.0, (1, 2), (1, True), (1,), (items,), items, None] * 2:
        for _ in range(2):
            function(out, c=c)
            assert driver.launches[-1].geometry[0] == len(repr(c))
            items[0] = 1000 - items[0]


def test_a_binding_notices_overlaps_and_wide_sizes(monkeypatch):
    memory, runs = np.zeros((3, 256, 8), "f4"), count_calls(monkeypatch, Jit, "_run")
    x, y, z = map(DeviceArray, memory)
    function = one_block(running_sum)
    for args in [(x, y), (y, z), (x, x), (z, x), (y, y)]:
        function(*args)
    assert len(runs) == 2
    with pytest.raises(ArgumentError, match="share memory"):
        for out in (memory[1, :128], memory[0, 8:136]):
            shifted(DeviceArray(memory[0, :128]), DeviceArray(out), by=0)

    function, sizes = jit(lambda x, n: store(x, n * 4096), dynamic=True), []
    far = np.lib.stride_tricks.as_strided(memory, (2,), (2**34,))
    for array, n in [(memory[0, :, 0], 1), (far, 1), (memory[0, :, 0], 2**20)] * 2:
        sizes.append(len(launched(monkeypatch, function, DeviceArray(array), n)[0][2]))
    assert sizes == [4, 8, 8] * 2


def test_scratch_of_a_new_size_is_not_planned(monkeypatch):
    runs, out = count_calls(monkeypatch, Jit, "_run"), np.ones(64, "i4")

    @jit(dynamic=True)
    def clear(out):
        gpu_dialect.memcpy(None, [], out, nv.scratch(out.shape, out.dtype, zeroed=True))

    for n in (3, 9, 20):
        clear(DeviceArray(out[:n]))
        assert out.sum() == 64 - n
    assert len(runs) == 1


def test_a_cooperative_launch_must_be_resident():
    kernel = kernel_of(Parameter("array", dtypes.i32, 1), cooperative=True, early_launch=True)
    a, body = np.zeros(4, np.int32), steps.FILL + launch(f"%a : {VECTOR}", grid="%n")
    with pytest.raises(LimitError, match="4,225 blocks.* holds 4,224"):
        run(f"%a: {VECTOR}, %n: index", body, DeviceArray(a), 4225, kernel=kernel)
    assert not a.any()
    run(f"%a: {VECTOR}, %n: index", body, DeviceArray(a), 4224, kernel=kernel)
    assert driver.launches[0].attributes == [(2, 1), (6, 1)]


def test_the_cuda_array_interface():
    def offered(array, **changes):
        return SimpleNamespace(__cuda_array_interface__=array.__array_interface__ | changes)

    out = np.zeros(8, np.int32)
    function = replay(jit(lambda a: gpu_dialect.memset(None, [], a, nv.const(1, nv.i32)) and None))
    function(offered(out[::2], stream=7))
    function(offered(out[:2]))
    assert out.tolist() == [1, 1, 1, 0, 1, 0, 1, 0] and driver.waits == [7, 0, 0]
    for changes, message in [
        ({"data": (out.ctypes.data, True)}, "read-only"),
        ({"data": (0, False)}, "no address"),
        ({"mask": out}, "masked"),
        ({"typestr": ">i4"}, ">i4"),
        ({"shape": None}, "no valid __cuda_array_interface__"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            function(offered(out, **changes))


def test_a_binding_keeps_no_array():
    function, array = jit(store), DeviceArray(np.zeros(1, np.int32))
    for n in range(60):
        replay(function)(array, n)
        function(array, n)
    assert sum(map(len, function._bindings.kept.values())) == 1
    alive = weakref.ref(array)
    del array
    assert alive() is None


def test_replay_records_only_what_comes_again_once_calls_vary():
    function, runs, out = jit(store), [], DeviceArray(np.zeros(1, np.int32))
    wrapper = replay(lambda out, n: (runs.append(None), function(out, n))[1])
    for n in [*range(100), *[-1] * 10]:
        wrapper(out, n)
    assert (len(runs), len(driver.launches)) == (103, 110)


def test_replay_skips_only_calls_that_it_can_repeat(capsys):
    function = jit(store)

    @replay
    def wrapper(out, *, mode):
        print(mode, end=" ")
        if mode != "idle":
            function(DeviceArray(np.zeros(1, np.int32) if mode == "temporary" else out.host[1:]), 1)
        return [out] if mode == "fresh" else out

    memory = np.zeros(2, np.int32)
    for mode in ("view", "temporary", "idle", "fresh"):
        for out in (DeviceArray(memory), DeviceArray(memory)):
            assert wrapper(out, mode=mode) in (out, [out])
    assert capsys.readouterr().out == "view temporary temporary idle idle fresh fresh "
    assert len(driver.launches) == 6


def test_calls_that_take_turns_are_prepared_once(monkeypatch):
    function, outs = jit(store), [DeviceArray(np.zeros(1, np.int32)) for _ in range(3)]
    prepared, seen = count_calls(monkeypatch, Site, "prepare"), []
    function(outs[0], 0)
    fresh = jit(store)
    for out in outs * 3:
        seen.append(launched(monkeypatch, function, out, 7))
    assert len(prepared) == 1 + 3
    assert seen == [launched(monkeypatch, fresh, out, 7) for out in outs] * 3


def test_a_wrapper_that_changes_a_list_is_not_bound_to_what_it_left():
    function = jit(lambda out, n: nv.kernel(grid=n, block=1)(lambda: None)())
    wrapper, sizes = replay(lambda out, sizes: function(out, sizes.pop())), [1, 2, 3, 4]
    out = DeviceArray(np.zeros(1, np.int32))
    for _ in range(4):
        wrapper(out, sizes)
    assert [each.geometry[0] for each in driver.launches] == [4, 3, 2, 1]


def test_replay_tells_its_arguments_apart():
    function = jit(lambda out, n: nv.kernel(grid=n, block=1)(lambda: None)())
    memory = np.zeros(8, np.int32)

    @replay
    def wrapper(number, *, into):
        (out,) = into
        found = nv.arrays.describe(out)
        function(out, len(repr(number)) + 10 * found.shape[0] + 100 * (found.address % 16))
        return out

    for _ in range(3):
        for number, view in itertools.product((0, 0.0, -0.0, False), (memory[1:], memory[:7])):
            out = DeviceArray(view)
            assert wrapper(number, into=[out]) is out
            expected = len(repr(number)) + 70 + 100 * (out.data.ptr % 16)
            assert driver.launches[-1].geometry[0] == expected


@pytest.mark.parametrize(
    "work",
    [lambda x: ctypes.memset(nv.arrays.describe(x).address, 0, 4), lambda x: nv.synchronize()],
)
def test_replay_skips_neither_a_raw_pointer_nor_a_wait(capsys, work):
    function, out = jit(store), DeviceArray(np.zeros(1, np.int32))

    @replay
    def wrapper(out):
        print(end=".")
        work(out)
        function(out, 1)

    for _ in range(5):
        wrapper(out)
    assert capsys.readouterr().out == "....."
