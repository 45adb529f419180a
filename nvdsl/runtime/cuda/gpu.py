"""One Hopper GPU: its loaded kernels, its tensor maps, and launches made ready ahead of time."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

from nvdsl.compiler import ptxas
from nvdsl.core import dtypes, hopper
from nvdsl.core.program import Kernel, Launch, TensorMap, View
from nvdsl.runtime.cuda import driver
from nvdsl.runtime.cuda.driver import checked
from nvdsl.runtime.host import parameters
from nvdsl.runtime.memo import Memo

HOPPER = (9, 0)
# Scratch memory up to this size stays in the pool between calls.
POOL_KEEPS_BYTES = 256 << 20
_EMPTY_KERNEL = ".version 8.0\n.target sm_90a\n.address_size 64\n.visible .entry empty() { ret; }"
_LARGE_ARRAY_BIT = 85  # of an encoded tensor map

_ELEMENTS = {
    dtypes.f16: "FLOAT16",
    dtypes.bf16: "BFLOAT16",
    dtypes.f32: "FLOAT32",
    dtypes.f64: "FLOAT64",
    dtypes.i32: "INT32",
    dtypes.i64: "INT64",
}


def mode_names(dtype: dtypes.DType, swizzle: int, promotion: int, fill_nan: bool) -> list[str]:
    """The driver's names for a tensor map's element type, swizzle, L2 promotion and fill."""
    modes = {
        "DATA_TYPE": _ELEMENTS.get(dtype, f"UINT{8 * dtype.itemsize}"),
        "SWIZZLE": f"{swizzle}B" if swizzle else "NONE",
        "L2_PROMOTION": f"L2_{promotion}B" if promotion else "NONE",
        "FLOAT_OOB_FILL": "NAN_REQUEST_ZERO_FMA" if fill_nan else "NONE",
    }
    return [f"CU_TENSOR_MAP_{kind}_{mode}" for kind, mode in modes.items()]


class Gpu:
    """Apart from the constructor, methods need `driver.active(ordinal)`."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.cuda = cuda = driver.api()
        handle = driver.device_handle(ordinal)

        def attribute(name: str) -> int:
            which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return checked(cuda.cuDeviceGetAttribute(which, handle), "querying the GPU")

        name = checked(cuda.cuDeviceGetName(256, handle), "querying the GPU")
        self.name: str = name.split(b"\0")[0].decode()
        self.uuid: bytes = checked(cuda.cuDeviceGetUuid(handle), "querying the GPU").bytes
        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        capability = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        self._driver_version = checked(cuda.cuDriverGetVersion(), "querying the driver")
        self.why_unusable = None
        if capability != HOPPER:
            self.why_unusable = (
                f"GPU {ordinal} ({self.name}) has compute capability {capability[0]}."
                f"{capability[1]}, but nvdsl's kernels need Hopper's 9.0 (H100, H200, GH200)"
            )
        # Modules are never unloaded, because a captured graph may still launch them.
        self._functions: dict[tuple[bytes, int], Any] = {}
        self._tensor_maps: Memo[bytes] = Memo(4096)
        self._resident_clusters: dict[int, int] = {}

    @cached_property
    def pool(self) -> Any:
        """A pool of nvdsl's own, so that its threshold does not change the process's default."""
        cuda = self.cuda
        properties = cuda.CUmemPoolProps()
        properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.ordinal
        threshold = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        with driver.outside_capture():
            pool = checked(cuda.cuMemPoolCreate(properties), "creating a memory pool")
            keeps = cuda.cuuint64_t(POOL_KEEPS_BYTES)
            checked(cuda.cuMemPoolSetAttribute(pool, threshold, keeps), "creating a memory pool")
        return pool

    @cached_property
    def _empty_kernel(self) -> Any:
        cuda, doing = self.cuda, "querying the GPU"
        with driver.outside_capture():
            module = checked(cuda.cuModuleLoadData(ptxas.assemble(_EMPTY_KERNEL)[0]), doing)
            function = checked(cuda.cuModuleGetFunction(module, b"empty"), doing)
            self._allow(function, hopper.SHARED_BYTES, True, doing)
        return function

    def resident_clusters(self, size: int) -> int:
        """How many clusters run at once, if each block needs a multiprocessor to itself.

        A cluster stays within one group of multiprocessors, and cards differ in their groups.
        """
        if size not in self._resident_clusters:
            cuda = self.cuda
            shape = cuda.CUlaunchAttribute()
            shape.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            extents = shape.value.clusterDim
            extents.x, extents.y, extents.z = size, 1, 1
            config = cuda.CUlaunchConfig()
            config.gridDimX, config.gridDimY, config.gridDimZ = size * self.multiprocessors, 1, 1
            config.blockDimX, config.blockDimY, config.blockDimZ = hopper.WARPGROUP_SIZE, 1, 1
            config.sharedMemBytes, config.attrs, config.numAttrs = hopper.SHARED_BYTES, [shape], 1
            found = cuda.cuOccupancyMaxActiveClusters(self._empty_kernel, config)
            self._resident_clusters[size] = checked(found, "querying the GPU")
        return self._resident_clusters[size]

    def function(self, kernel: Kernel, cubin: bytes) -> Any:
        key = cubin, kernel.shared_bytes
        if key not in self._functions:
            with driver.outside_capture():
                self._functions[key] = self._load(kernel, cubin)
        return self._functions[key]

    def _load(self, kernel: Kernel, cubin: bytes) -> Any:
        cuda, doing = self.cuda, f"loading the kernel {kernel.name}"
        module = checked(cuda.cuModuleLoadData(cubin), doing)
        function = checked(cuda.cuModuleGetFunction(module, kernel.name.encode()), doing)
        x, y, z = kernel.cluster
        self._allow(function, kernel.shared_bytes, x * y * z > hopper.PORTABLE_CLUSTER, doing)
        return function

    def _allow(self, function: Any, shared_bytes: int, large_cluster: bool, doing: str) -> None:
        cuda, attributes = self.cuda, {"MAX_DYNAMIC_SHARED_SIZE_BYTES": shared_bytes}
        if large_cluster:
            attributes["NON_PORTABLE_CLUSTER_SIZE_ALLOWED"] = 1
        for name, value in attributes.items():
            which = getattr(cuda.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
            checked(cuda.cuFuncSetAttribute(function, which, value), doing)

    def encode(self, tensor_map: TensorMap) -> bytes:
        found = self._tensor_maps.get(tensor_map)
        return found or self._tensor_maps.keep(tensor_map, self._encode(tensor_map))

    def _encode(self, tensor_map: TensorMap) -> bytes:
        cuda, view = self.cuda, tensor_map.view
        size = view.dtype.itemsize
        # The driver checks the stride of an axis with one element too, and wants a list at rank 1.
        unused = -(-view.shape[-1] * size // hopper.TMA_ALIGNMENT) * hopper.TMA_ALIGNMENT
        outer = zip(view.shape[:-1], view.strides, strict=False)
        strides = [unused if extent == 1 else stride * size for extent, stride in outer] or [unused]
        element, swizzle, promotion, fill = mode_names(
            view.dtype, tensor_map.swizzle, tensor_map.l2_promotion, tensor_map.fill_nan
        )
        array = (
            getattr(cuda.CUtensorMapDataType, element),
            len(view.shape),
            view.address,
            [cuda.cuuint64_t(extent) for extent in reversed(view.shape)],
            [cuda.cuuint64_t(stride) for stride in reversed(strides)],
        )
        modes = (
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cuda.CUtensorMapSwizzle, swizzle),
            getattr(cuda.CUtensorMapL2promotion, promotion),
            getattr(cuda.CUtensorMapFloatOOBfill, fill),
        )
        if (pixels := tensor_map.im2col) is None:
            box = [cuda.cuuint32_t(extent) for extent in reversed(tensor_map.box)]
            steps = [cuda.cuuint32_t(1)] * len(view.shape)
            result = cuda.cuTensorMapEncodeTiled(*array, box, steps, *modes)
        else:
            corners = list(pixels.lower[::-1]), list(pixels.upper[::-1])
            steps = [cuda.cuuint32_t(step) for step in (1, *pixels.steps[::-1], 1)]
            sizes = tensor_map.box[::-1]
            result = cuda.cuTensorMapEncodeIm2col(*array, *corners, *sizes, steps, *modes)
        encoded = checked(result, f"encoding the tensor map of {view.name}")
        return self._mended(ctypes.string_at(encoded.getPtr(), parameters.TENSOR_MAP_BYTES), view)

    def _mended(self, encoded: bytes, view: View) -> bytes:
        """Drivers up to CUDA 13.1 set a bit that is right only for arrays of 128 KiB or more."""
        span = 1 + sum((n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True))
        if self._driver_version > 13_010 or span * view.dtype.itemsize >= 128 << 10:
            return encoded
        bits = int.from_bytes(encoded, "little") & ~(1 << _LARGE_ARRAY_BIT)
        return bits.to_bytes(len(encoded), "little")


@cache
def gpu(ordinal: int) -> Gpu:
    return Gpu(ordinal)


class ReadyLaunch:
    """A launch whose argument buffer is filled in."""

    def __init__(self, device: Gpu, function: Any, launch: Launch, *extra: bytes) -> None:
        self._cuda, self._function = device.cuda, function
        self.kernel, self._grid, self._block = launch.kernel, launch.grid, launch.block
        values = [*parameters.pack(launch, device.encode), *extra]
        self.values = ctypes.create_string_buffer(b"".join(values))
        starts = itertools.accumulate(map(len, values), initial=ctypes.addressof(self.values))
        self._pointers = (ctypes.c_uint64 * (len(values) + 1))(*starts)

    def on(self, stream: int) -> Start:
        cuda, config = self._cuda, self._cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = self._grid
        config.blockDimX, config.blockDimY, config.blockDimZ = self._block
        config.sharedMemBytes, config.hStream = self.kernel.shared_bytes, cuda.CUstream(stream)
        if self.kernel.early_launch:
            early, kinds = cuda.CUlaunchAttribute(), cuda.CUlaunchAttributeID
            early.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [early], 1
        if self.kernel.cooperative:
            together = cuda.CUlaunchAttribute()
            together.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
            together.value.cooperative = 1
            attributes = [early, together] if self.kernel.early_launch else [together]
            config.attrs, config.numAttrs = attributes, len(attributes)
        pointers = config.getPtr(), int(self._function), ctypes.addressof(self._pointers), None
        call = partial(driver.launch_function(), *map(ctypes.c_void_p.from_param, pointers))
        return Start(call, self, config)


@dataclass(frozen=True, slots=True)
class Start:
    """The driver call that launches on one stream, and the owners of what it points to."""

    call: Callable[[], int]
    launch: ReadyLaunch
    config: Any

    def check(self, status: int) -> None:
        if status:
            doing = f"launching {self.launch.kernel.name}"
            raise driver.failure(driver.api().CUresult(status), doing)
