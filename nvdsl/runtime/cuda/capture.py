"""What comes before a launch in a CUDA graph that is being captured."""

from __future__ import annotations

from ctypes import byref, c_int, c_void_p

from nvdsl.runtime.cuda import driver
from nvdsl.runtime.cuda.gpu import Gpu

_ACTIVE = 1  # CU_STREAM_CAPTURE_STATUS_ACTIVE


def cannot_start_early(device: Gpu, stream: int) -> bool:
    """Whether `stream` is being captured, after kernels that are not known to allow it.

    An edge that waits to be allowed would then only cost 0.3 µs. If a query fails, the launch
    itself reports why.
    """
    status = c_int()
    driver.entry_point("cuStreamIsCapturing")(c_void_p(stream), byref(status))
    if status.value != _ACTIVE:
        return False
    nodes = device.cuda.cuStreamGetCaptureInfo(device.cuda.CUstream(stream))[4]
    return bool(nodes) and all(_is_plain_kernel(device, node) for node in nodes)


def _is_plain_kernel(device: Gpu, node: object) -> bool:
    cuda = device.cuda
    if cuda.cuGraphNodeGetType(node)[1] != cuda.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL:
        return False
    failed, parameters = cuda.cuGraphKernelNodeGetParams(node)
    return bool(failed) or int(parameters.func) not in device.allow_next
