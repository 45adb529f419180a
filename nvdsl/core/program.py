"""What tracing, the compiler, the executor and the devices hand to each other."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from nvdsl.core.dtypes import DType
from nvdsl.core.errors import SourceLine
from nvdsl.core.hopper import Dim3


@dataclass(frozen=True)
class ArrayType:
    """What a compilation knows of an array. Strides are in elements; `None` is dynamic."""

    dtype: DType
    shape: tuple[int | None, ...]
    strides: tuple[int | None, ...] | None = None  # None: C-contiguous


@dataclass(frozen=True)
class Alignment:
    """The powers of two, up to 16, that divide an argument's address and sizes, in bytes.

    A compilation depends on these only if its trace asks for them.
    """

    start: int
    strides: int  # all but the unit stride; 0 if an axis is empty, reversed or too long for TMA
    rows: int  # the length of the contiguous axis


@dataclass(frozen=True)
class Parameter:
    """One argument of an outlined kernel.

    The cubin takes an array as two equal pointers, then its offset, extents and strides at the
    kernel's index width; a tensor map as 128 bytes aligned to 64; a bool as one byte; and an
    `index` at the index width.
    """

    kind: Literal["array", "tensor_map", "scalar"]
    dtype: DType
    rank: int = 0
    written: bool = False  # the kernel may write through it
    alignment: int = 1  # bytes, which the address of the first element must be a multiple of
    constant: bool = False  # no kernel that may still run writes it, so it may be read early


@dataclass(frozen=True)
class SharedBuffer:
    """A named range of a block's shared memory."""

    name: str
    offset: int
    size: int
    kind: Literal["data", "mbarriers"]
    line: SourceLine | None = None


@dataclass(frozen=True)
class Role:
    """The name that reports give to a run of warpgroups."""

    name: str
    first_warpgroup: int
    warpgroups: int


@dataclass(frozen=True)
class Kernel:
    """One outlined kernel, lowered to the level from which both devices start.

    `source` is a module that holds one `gpu.module` with one `gpu.func`, with source locations.
    All shared memory, barriers included, is the dynamic array, which is aligned to 1024 bytes.
    """

    name: str
    source: str
    parameters: tuple[Parameter, ...]
    index_bits: int
    block: Dim3 | None  # None: chosen at run time
    cluster: Dim3
    shared_bytes: int
    shared: tuple[SharedBuffer, ...] = ()
    roles: tuple[Role, ...] = ()
    entry_registers: int | None = None  # for each thread, if the kernel uses setmaxnreg
    blocks_per_sm: int | None = None  # caps registers so that this many blocks fit
    early_launch: bool = False  # programmatic dependent launch
    cooperative: bool = False  # all its blocks run at once, or the launch is refused
    # With bounded waits: the line of each, and the cubin takes a pointer to a fault record last.
    waits: tuple[SourceLine | None, ...] = ()
    # Of a tile kernel: the fragments that a spill would be due to, and the largest one's line.
    fullest: tuple[str, SourceLine | None] | None = None
    line: SourceLine | None = None


@dataclass(frozen=True)
class Program:
    """The host steps, as a module that holds one `func.func`, and the kernels they launch.

    `gpu.launch_func @module::@function` runs `kernels[module]`. Its shared-memory size and its
    cluster are the `Kernel`'s, whatever its operands say.
    """

    name: str
    host: str
    kernels: Mapping[str, Kernel]
    index_bits: int


@dataclass(frozen=True)
class View:
    """An array in device memory, whose first element is `offset` elements past `base`."""

    name: str
    dtype: DType
    base: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def address(self) -> int:
        return self.base + self.offset * self.dtype.itemsize


@dataclass(frozen=True)
class PixelBox:
    """Where an im2col map's window may start, for each axis between the images and the channels.

    Along an axis of n pixels it goes from `lower` to `n - 1 + upper`, in `steps`.
    """

    lower: tuple[int, ...]
    upper: tuple[int, ...]
    steps: tuple[int, ...]


@dataclass(frozen=True)
class TensorMap:
    """What the driver's encoder is told. `box` goes outermost first, as `view.shape` does.

    In im2col mode, `box` is the pixels and the channels of one copy.
    """

    view: View
    box: tuple[int, ...]
    swizzle: int = 0  # bytes
    l2_promotion: int = 0  # bytes
    fill_nan: bool = False
    im2col: PixelBox | None = None


@dataclass(frozen=True)
class Launch:
    """One run of a kernel, with an argument for each of its parameters."""

    kernel: Kernel
    grid: Dim3
    block: Dim3
    arguments: tuple[View | TensorMap | int | float, ...]
