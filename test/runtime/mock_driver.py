"""A stand-in for libcuda, beneath the real cuda-bindings, so that CI covers the GPU path.

Device memory is host memory. Kernels are recorded, not run. The bindings keep whichever driver
they first load, so a process that installs this one can never use a GPU.
"""

import ctypes
import hashlib
import sys
import threading
import traceback
from ctypes import CFUNCTYPE, c_char_p, c_int, c_uint32, c_uint64
from types import SimpleNamespace

import numpy as np

from nvdsl.runtime.libraries.adapters import at_address

# The library forwards what nvdsl calls directly, and the look-up through which the bindings find
# the rest.
_DIRECT = ("cuLaunchKernelEx", "cuTensorMapEncodeTiled", "cuTensorMapEncodeIm2col")
_DIRECT += ("cuStreamIsCapturing",)
_ARGUMENTS = ", ".join(f"a{i}" for i in range(15))
_DECLARED = _ARGUMENTS.replace("a", "long a")
SHIM = """
void *(*resolve)(const char *);
int cuGetProcAddress_v2(const char *name, void **found, int version, long flags, int *status) {
    *found = resolve(name);
    return 0;
}
""" + "".join(
    f'int {name}({_DECLARED}) {{ return ((int (*)({_DECLARED}))resolve("{name}"))({_ARGUMENTS}); }}'
    for name in _DIRECT
)
OUT_OF_MEMORY, INVALID_CONTEXT, ILLEGAL_ADDRESS, UNKNOWN = 2, 201, 700, 999
CONTEXT = 0xC0
SLOT = 136  # bytes from one of a kernel's parameters to the next
FUNCTION, MEMSET_NODE = 0xF0, 0x5E7


def words(address, count, kind=c_uint64):
    return list((kind * count).from_address(address))


def put(address, value, kind=c_uint64):
    kind.from_address(address).value = value


def low(argument):
    """An `int` argument, whose register's upper half holds anything."""
    return argument & 0xFFFFFFFF


class Driver(threading.local):
    """Entry points take each argument as a 64-bit word. Contexts are per thread."""

    version, capability, capturing = 13_000, (9, 0), False
    last_nodes = ()  # of a capture. A kernel's node is its function's handle
    memory_limit, sync_status, on_launch = 1 << 30, 0, None
    launches, tensor_maps, live, attributes, waits = [], [], {}, {}, []
    events, joins = {}, []  # a join is who waits, for whom, and after how many launches

    def __init__(self):
        self.contexts = []

    def cuInit(self, flags):
        pass

    def cuDriverGetVersion(self, out):
        put(out, self.version, c_int)

    def cuDeviceGet(self, out, ordinal):
        put(out, low(ordinal), c_int)

    def cuDeviceGetName(self, out, size, device):
        ctypes.memmove(out, b"Mock H100\0", 10)

    def cuDeviceGetUuid(self, out, device):
        ctypes.memmove(out, bytes([low(device)]) * 16, 16)

    def cuDeviceGetAttribute(self, out, which, device):
        put(out, {16: 132, 75: self.capability[0], 76: self.capability[1]}[low(which)], c_int)

    def cuDevicePrimaryCtxRetain(self, out, device):
        put(out, CONTEXT + low(device))

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def cuCtxPopCurrent(self, out):
        put(out, self.contexts.pop())

    def cuCtxGetCurrent(self, out):
        return put(out, self.contexts[-1] if self.contexts else 0)

    def cuCtxGetDevice(self, out):
        return put(out, self.contexts[-1] - CONTEXT, c_int) if self.contexts else INVALID_CONTEXT

    def cuCtxSynchronize(self):
        pass

    def cuThreadExchangeStreamCaptureMode(self, mode):
        put(mode, 0, c_int)

    def cuStreamIsCapturing(self, stream, out):
        put(out, self.capturing, c_int)

    def cuStreamGetCaptureInfo(self, stream, status, identity, graph, nodes, edges, count):
        self.lists = (c_uint64 * 8)(*self.last_nodes), (c_uint64 * 8)()
        put(status, self.capturing, c_int)
        put(nodes, ctypes.addressof(self.lists[0]))
        put(edges, ctypes.addressof(self.lists[1]))
        put(count, len(self.last_nodes))

    def cuGraphNodeGetType(self, node, out):
        put(out, 2 if node == MEMSET_NODE else 0, c_int)

    def cuGraphKernelNodeGetParams(self, node, out):
        put(out, node)

    def cuEventCreate(self, out, flags):
        put(out, 0xE0)

    def cuEventRecord(self, event, stream):
        self.events[event] = stream

    def cuStreamWaitEvent(self, stream, event, flags):
        self.joins.append((stream, self.events[event], len(self.launches)))

    def cuEventDestroy(self, event):
        del self.events[event]

    def cuStreamSynchronize(self, stream):
        self.waits.append(stream)
        return self.sync_status

    def cuModuleLoadData(self, out, image):
        assert ctypes.string_at(image, 4) == b"\x7fELF"
        put(out, 0xAB)

    def cuModuleGetFunction(self, out, module, name):
        put(out, FUNCTION)

    def cuFuncGetParamInfo(self, function, number, offset, size):
        put(offset, SLOT * number)

    def cuFuncSetAttribute(self, function, which, value):
        self.attributes[low(which)] = low(value)

    def cuOccupancyMaxActiveClusters(self, out, function, config):
        attribute = words(config + 40, 1)[0]
        size = words(attribute + 8, 1, c_uint32)[0]
        put(out, sum(group // size for group in (18, 18, 18, 18, 16, 16, 16, 12)), c_int)

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, out, function, threads, shared_bytes):
        put(out, min(2048 // low(threads), 32), c_int)

    def cuPointerGetAttribute(self, out, which, address):
        put(out, 0, c_int)

    def cuMemPoolCreate(self, out, properties):
        assert words(properties, 4, c_int) == [1, 0, 1, 0]  # pinned, no export, on device 0
        put(out, 0xB0)

    def cuMemPoolSetAttribute(self, pool, which, value):
        assert (low(which), words(value, 1)) == (4, [256 << 20])

    def cuMemAllocFromPoolAsync(self, out, size, pool, stream):
        if size > self.memory_limit:
            return OUT_OF_MEMORY
        memory = np.full(size + 256, 0xAA, np.uint8)
        address = memory.ctypes.data + -memory.ctypes.data % 256
        self.live[address] = memory
        return put(out, address)

    def cuMemFreeAsync(self, address, stream):
        del self.live[address]

    def cuMemcpy(self, target, source, size):
        ctypes.memmove(target, source, size)

    cuMemcpyHtoDAsync = cuMemcpyDtoHAsync = cuMemcpyDtoDAsync = cuMemcpy

    def cuMemsetD8Async(self, address, value, count, stream):
        at_address(address, 1, (count,), (1,))[:] = value & 0xFF

    def cuMemsetD16Async(self, address, value, count, stream):
        at_address(address, 2, (count,), (1,))[:] = value & 0xFFFF

    def cuMemsetD32Async(self, address, value, count, stream):
        at_address(address, 4, (count,), (1,))[:] = low(value)

    def cuMemsetD2D32Async(self, address, pitch, value, width, height, stream):
        at_address(address, 4, (height, width), (pitch // 4, 1))[:] = low(value)

    def cuTensorMapEncodeTiled(
        self, out, element, rank, address, shape, strides, box, steps, _, swizzle, promotion, fill
    ):
        rank = low(rank)
        assert strides and words(steps, rank, c_uint32) == [1] * rank
        layout = words(shape, rank), words(strides, rank - 1), words(box, rank, c_uint32)
        self.tensor_maps.append((low(element), address, *layout, low(swizzle), low(fill)))
        assert out % 64 == 0
        ctypes.memmove(out, hashlib.shake_128(repr(self.tensor_maps[-1]).encode()).digest(128), 128)

    def cuTensorMapEncodeIm2col(
        self, out, element, rank, address, shape, strides, lower, upper, channels, pixels, steps
    ):
        rank = low(rank)
        corners = (words(each, rank - 2, c_int) for each in (lower, upper))
        walk = low(channels), low(pixels), words(steps, rank, c_uint32)
        self.tensor_maps.append((words(shape, rank), words(strides, rank - 1), *corners, *walk))
        ctypes.memset(out, 0xFF, 128)

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        stream, attributes, count = words(config + 32, 3)
        geometry = words(config, 7, c_uint32)
        attributes = [(*words(attributes + 72 * i, 3, c_int)[::2],) for i in range(low(count))]
        if not self.contexts:
            return INVALID_CONTEXT
        launch = SimpleNamespace(geometry=geometry, stream=stream, attributes=attributes)
        self.launches.append(launch)
        if self.on_launch:
            first, buffer, second, _, end = words(extra, 5)
            assert (parameters, first, second, end) == (0, 1, 2, 0)
            self.on_launch(lambda i, size: ctypes.string_at(buffer + SLOT * i, size))
        return 0


driver = Driver()
_entry_points = {}


def _entry_point(name):
    method = getattr(Driver, name, None)

    def call(*args):
        try:
            return method(driver, *args) or 0
        except Exception:
            traceback.print_exc()
            return UNKNOWN

    return CFUNCTYPE(c_int, *[c_uint64] * (method.__code__.co_argcount - 1 if method else 0))(call)


@CFUNCTYPE(c_uint64, c_char_p)
def _resolve(name):
    if name not in _entry_points:
        _entry_points[name] = _entry_point(name.decode())
    return ctypes.cast(_entry_points[name], ctypes.c_void_p).value


def install(library):
    """Use the compiled `SHIM` at this path as the driver, and `DeviceArray` as CuPy's array."""
    put(
        ctypes.addressof(c_uint64.in_dll(ctypes.CDLL(library), "resolve")),
        ctypes.cast(_resolve, ctypes.c_void_p).value,
    )
    cuda = SimpleNamespace(get_current_stream=lambda device: current_stream)
    sys.modules["cupy"] = SimpleNamespace(ndarray=DeviceArray, cuda=cuda)


current_stream = SimpleNamespace(ptr=0)


class DeviceArray:
    """What nvdsl reads of a CuPy array, over the NumPy array `host`."""

    def __init__(self, host, device=0):
        self.host, self.device = host, SimpleNamespace(id=device)
        self.shape, self.strides, self.dtype = host.shape, host.strides, host.dtype
        self.ndim = host.ndim
        self._c_contiguous = host.flags.c_contiguous
        self.data = SimpleNamespace(ptr=host.ctypes.data, device_id=device)
