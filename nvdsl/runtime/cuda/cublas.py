"""cuBLAS's GEMM, as the peer that `nvdsl.timing` measures against."""

from __future__ import annotations

import importlib
from ctypes import CDLL, byref, c_float, c_size_t, c_void_p
from functools import cache
from typing import Any

from nvdsl.core import dtypes
from nvdsl.core.errors import ArgumentError, DeviceError
from nvdsl.runtime.cuda import driver
from nvdsl.runtime.libraries import touches
from nvdsl.runtime.libraries.adapters import ArrayInfo, describe
from nvdsl.runtime.libraries.streams import stream_reader

WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for Hopper
_DATA_TYPES = {dtypes.f32: 0, dtypes.f16: 2, dtypes.bf16: 14}
_COMPUTE_32F, _DEFAULT_ALGORITHM = 68, -1


@cache
def library() -> CDLL | None:
    try:
        found = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cublas")
        return CDLL(found.abs_path)
    except (ImportError, RuntimeError, OSError):
        return None


def _call(name: str, *args: Any) -> None:
    if status := getattr(library(), name)(*args):
        raise DeviceError(f"{name} failed with cuBLAS status {status}")


@cache
def _session(ordinal: int) -> tuple[c_void_p, c_void_p]:
    """A handle and its workspace."""
    handle = c_void_p()
    with driver.outside_capture():
        _call("cublasCreate_v2", byref(handle))
        workspace = driver.checked(
            driver.api().cuMemAlloc(WORKSPACE_BYTES), "allocating for cuBLAS"
        )
    return handle, c_void_p(int(workspace))


def _layout(matrix: ArrayInfo, name: str) -> tuple[int, int]:
    """Whether the matrix is column-major, and its leading dimension."""
    (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.strides
    if (column_stride == 1 or columns == 1) and (row_stride >= columns or rows == 1):
        return 0, row_stride if rows > 1 else columns
    if row_stride == 1 and column_stride >= rows:
        return 1, column_stride
    raise ArgumentError(f"{name} has strides {matrix.strides}; cuBLAS needs one of them to be 1")


def gemm(a: Any, b: Any, out: Any) -> None:
    """`out = a @ b` on the current stream, for a row-major `out`."""
    a, b, out = matrices = [describe(*each) for each in ((a, "a"), (b, "b"), (out, "out"))]
    if not all(len(m.shape) == 2 and m.dtype in _DATA_TYPES for m in matrices):
        raise ArgumentError("the cuBLAS peer takes matrices of f16, bf16 or f32")
    if a.device is None or not a.device == b.device == out.device:
        raise ArgumentError("the cuBLAS peer takes matrices on one GPU")
    (m, k), n = a.shape, b.shape[1]
    if b.shape[0] != k or out.shape != (m, n):
        raise ArgumentError(f"the shapes {a.shape} @ {b.shape} = {out.shape} do not agree")
    (a_op, lda), (b_op, ldb), (out_op, ldc) = map(_layout, matrices, ("a", "b", "out"))
    if out_op:
        raise ArgumentError("the cuBLAS peer needs a row-major out")
    touches.report("cuBLAS")
    stream = stream_reader(a.library, a.device)()
    with driver.active(a.device):
        handle, workspace = _session(a.device)
        _call("cublasSetStream_v2", handle, c_void_p(stream))  # this resets the workspace
        _call("cublasSetWorkspace_v2", handle, workspace, c_size_t(WORKSPACE_BYTES))
        # cuBLAS is column-major, so it computes the transpose: out.T = b.T @ a.T.
        _call(
            "cublasGemmEx",
            *(handle, b_op, a_op, n, m, k, byref(c_float(1))),
            *(c_void_p(b.address), _DATA_TYPES[b.dtype], ldb),
            *(c_void_p(a.address), _DATA_TYPES[a.dtype], lda, byref(c_float(0))),
            *(c_void_p(out.address), _DATA_TYPES[out.dtype], ldc),
            *(_COMPUTE_32F, _DEFAULT_ALGORITHM),
        )
