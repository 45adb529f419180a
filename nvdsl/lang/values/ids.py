"""Where a thread is in its launch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from nvdsl.core import dtypes
from nvdsl.core.errors import TraceError
from nvdsl.core.layouts import Layout
from nvdsl.emit import nvvm
from nvdsl.emit.ops import value
from nvdsl.lang.trace import current, current_kernel
from nvdsl.lang.values.affine import Affine
from nvdsl.lang.values.number import Boolean, Integer, Number, cast


@dataclass(frozen=True)
class Axes:
    """An id or an extent along x, y and z."""

    op: str

    def _read(self, axis: str) -> Number:
        current_kernel(f"nv.{self.op.removeprefix('gpu.')}")
        raw = value(self.op, "index", dimension=f"#gpu<dim {axis}>")
        return cast(Number(raw, dtypes.index, Affine.size((self.op, axis))), current().integer)

    @property
    def x(self) -> Number:
        return self._read("x")

    @property
    def y(self) -> Number:
        return self._read("y")

    @property
    def z(self) -> Number:
        return self._read("z")

    def __iter__(self) -> Iterator[Number]:
        return map(self._read, "xyz")


thread_id = Axes("gpu.thread_id")
block_id = Axes("gpu.block_id")
block_dim = Axes("gpu.block_dim")
grid_dim = Axes("gpu.grid_dim")


def thread_rank() -> Number:
    """This thread's number in its block, x fastest, as an i32."""
    block = current_kernel("nv.thread_rank").block
    raw = nvvm.thread_in_block(flat=block is not None and block[1:] == (1, 1))
    return Number(raw, dtypes.i32, Affine.size("thread_rank"))


def first_position(layout: Layout) -> list[Integer]:
    """Where this thread's first value of `layout` lies, along each axis."""
    position: list[Integer] = [0] * len(layout.shape)
    rest: Integer = thread_rank() if layout.threads else 0
    if layout.threads and layout.thread_count > (current_kernel("a fragment").threads or 1024):
        raise TraceError(
            f"a fragment of {layout.shape} is spread over {layout.thread_count} threads, "
            "which is more than the block has"
        )
    for extent, axis, stride in layout.threads:
        if axis is not None:
            position[axis] += rest % extent * stride
        rest //= extent
    return position


def holds_original(layout: Layout) -> Boolean:
    """Whether this thread is the first of those that hold copies of the same elements."""
    original: Boolean = True
    below = 1
    for extent, axis, _ in layout.threads:
        if axis is None:
            original &= thread_rank() // below % extent == 0
        below *= extent
    return original
