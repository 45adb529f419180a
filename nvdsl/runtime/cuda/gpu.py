"""One Hopper GPU, and its loaded kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, cached_property

from nvdsl.compiler import ptxas
from nvdsl.core import dtypes, hopper
from nvdsl.core.program import Kernel, TensorMap
from nvdsl.runtime.cuda import driver
from nvdsl.runtime.cuda.driver import checked

HOPPER = (9, 0)
# Scratch memory up to this size stays in the pool between calls.
POOL_KEEPS_BYTES = 256 << 20
_EMPTY_KERNEL = ".version 8.0\n.target sm_90a\n.address_size 64\n.visible .entry empty() { ret; }"

_ELEMENTS = {
    dtypes.f16: "FLOAT16",
    dtypes.bf16: "BFLOAT16",
    dtypes.f32: "FLOAT32",
    dtypes.f64: "FLOAT64",
    dtypes.i32: "INT32",
    dtypes.i64: "INT64",
}


def mode_names(fixed: TensorMap) -> dict[str, str]:
    """The driver's types and names for a tensor map's modes, in the order of its encoders."""
    dtype, swizzle, promotion = fixed.view.dtype, fixed.swizzle, fixed.l2_promotion
    modes = {
        "DataType": "DATA_TYPE_" + _ELEMENTS.get(dtype, f"UINT{8 * dtype.itemsize}"),
        "Interleave": "INTERLEAVE_NONE",
        "Swizzle": f"SWIZZLE_{swizzle}B" if swizzle else "SWIZZLE_NONE",
        "L2promotion": f"L2_PROMOTION_L2_{promotion}B" if promotion else "L2_PROMOTION_NONE",
        "FloatOOBfill": "FLOAT_OOB_FILL_" + ("NAN_REQUEST_ZERO_FMA" if fixed.fill_nan else "NONE"),
    }
    return {f"CUtensorMap{kind}": f"CU_TENSOR_MAP_{mode}" for kind, mode in modes.items()}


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
        self.driver_version: int = checked(cuda.cuDriverGetVersion(), "querying the driver")
        self.why_unusable = None
        if capability != HOPPER:
            self.why_unusable = (
                f"GPU {ordinal} ({self.name}) has compute capability {capability[0]}."
                f"{capability[1]}, but nvdsl's kernels need Hopper's 9.0 (H100, H200, GH200)"
            )
        # Modules are never unloaded, because a captured graph may still launch them.
        self._functions: dict[tuple[bytes, int], object] = {}
        self.allow_next: set[int] = set()  # the functions that call `nv.allow_next_kernel`
        self._resident_clusters: dict[int, int] = {}

    @cached_property
    def pool(self) -> object:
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
    def _empty_kernel(self) -> object:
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
            launch = (size, 1, 1), (hopper.WARPGROUP_SIZE, 1, 1), hopper.SHARED_BYTES
            self._resident_clusters[size] = self._active_clusters(self._empty_kernel, *launch)
        return self._resident_clusters[size]

    def resident_blocks(self, kernel: Kernel, function: object, block: Sequence[int]) -> int:
        if (size := math.prod(kernel.cluster)) > 1:
            return (
                self._active_clusters(function, kernel.cluster, block, kernel.shared_bytes) * size
            )
        query = self.cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor
        found = query(function, math.prod(block), kernel.shared_bytes)
        return checked(found, "querying the GPU") * self.multiprocessors

    def _active_clusters(
        self, function: object, cluster: hopper.Dim3, block: Sequence[int], shared_bytes: int
    ) -> int:
        cuda, (x, y, z) = self.cuda, cluster
        shape = cuda.CUlaunchAttribute()
        shape.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        extents = shape.value.clusterDim
        extents.x, extents.y, extents.z = cluster
        config = cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = x * self.multiprocessors, y, z
        config.blockDimX, config.blockDimY, config.blockDimZ = block
        config.sharedMemBytes, config.attrs, config.numAttrs = shared_bytes, [shape], 1
        return checked(cuda.cuOccupancyMaxActiveClusters(function, config), "querying the GPU")

    def function(self, kernel: Kernel, cubin: bytes) -> object:
        key = cubin, kernel.shared_bytes
        if key not in self._functions:
            with driver.outside_capture():
                self._functions[key] = self._load(kernel, cubin)
        return self._functions[key]

    def _load(self, kernel: Kernel, cubin: bytes) -> object:
        cuda, doing = self.cuda, f"loading the kernel {kernel.name}"
        module = checked(cuda.cuModuleLoadData(cubin), doing)
        function = checked(cuda.cuModuleGetFunction(module, kernel.name.encode()), doing)
        if "launch_dependents" in kernel.source:
            self.allow_next.add(int(function))
        x, y, z = kernel.cluster
        self._allow(function, kernel.shared_bytes, x * y * z > hopper.PORTABLE_CLUSTER, doing)
        return function

    def _allow(self, function: object, shared_bytes: int, large_cluster: bool, doing: str) -> None:
        cuda, attributes = self.cuda, {"MAX_DYNAMIC_SHARED_SIZE_BYTES": shared_bytes}
        if large_cluster:
            attributes["NON_PORTABLE_CLUSTER_SIZE_ALLOWED"] = 1
        for name, value in attributes.items():
            which = getattr(cuda.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
            checked(cuda.cuFuncSetAttribute(function, which, value), doing)

    def offsets(self, function: object, count: int) -> list[int]:
        """Of a kernel's parameters. Their alignment counts from a place that the driver knows."""
        query, doing = self.cuda.cuFuncGetParamInfo, "querying a kernel's parameters"
        return [checked(query(function, number), doing) for number in range(count)]


@cache
def gpu(ordinal: int) -> Gpu:
    return Gpu(ordinal)
