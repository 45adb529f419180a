"""Lowers a host function to statements on integers, with every limit as a check among them.

Python and the C export both run these statements, and so refuse the same calls.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, TypeAlias

from nvdsl.core import dtypes, hopper
from nvdsl.core.dtypes import BY_MLIR, DType
from nvdsl.core.errors import ArgumentError, MemoryAccessError, SourceLine, TraceError
from nvdsl.core.program import Kernel, Parameter, PixelBox, Program, TensorMap, View
from nvdsl.core.terms import HIGHEST, MARK, Int, Term, differs, equal, every, narrowed, select
from nvdsl.runtime.host import parameters, scalars
from nvdsl.runtime.host.statements import range_of, wrapped
from nvdsl.runtime.host.steps import HostBlock, HostFunction, HostOp, MemrefType
from nvdsl.runtime.host.views import HostView, Ints, Views, merged

_TERMINATORS = ("func.return", "scf.yield", "scf.condition")
_KERNEL_OPERANDS = 11  # launch_func's group after the tokens, grid, block, cluster and bytes
_BOX = re.compile(r"memref<((?:\d+x)+)")
_MODE = re.compile(r"(swizzle|l2promo|oob|interleave) = (\w+)")


@dataclass(frozen=True)
class HostMap:
    """A tensor map. With im2col, `window` has each axis's lower corner, upper corner and step."""

    view: HostView
    window: Ints
    fixed: TensorMap
    line: SourceLine | None


class LaunchSite(NamedTuple):
    """A `gpu.launch_func`. For an array or a tensor map, `arguments` has all but its numbers."""

    kernel: Kernel
    arguments: list[View | TensorMap | None]


Known = Mapping[int, int | Sequence[int | None]]
Value: TypeAlias = "HostView | HostMap | Int"


def _parts(value: object) -> Iterator[Int]:
    """The integers in a value, or the value itself."""
    if isinstance(value, (HostView, HostMap)):
        value = tuple(getattr(value, field.name) for field in fields(value))
    if isinstance(value, tuple):
        for item in value:
            yield from _parts(item)
    elif isinstance(value, (Term, int)):
        yield value


def _with_parts(value: object, parts: Iterator[Int]) -> object:
    if isinstance(value, (HostView, HostMap)):
        rebuild: Callable[..., object] = type(value)
        return rebuild(*(_with_parts(getattr(value, f.name), parts) for f in fields(value)))
    if isinstance(value, tuple):
        return tuple(_with_parts(item, parts) for item in value)
    return next(parts) if isinstance(value, (Term, int)) else value


def _bytes_in(mode: str) -> int:
    """128 for "swizzle_128b", and 0 for "none"."""
    return int(mode.rpartition("_")[2].removesuffix("b")) if "_" in mode else 0


def _bits(value: Int, dtype: DType) -> Int:
    return Term("bits", (value, dtype)) if dtype.is_float else value


def given_view(position: int, name: str, kind: MemrefType) -> HostView:
    """The array argument at `position`, with what its type says in place of what is passed."""
    shape, strides = (
        tuple(
            Term(part, (str(position), str(axis)), least) if known is None else known
            for axis, known in enumerate(numbers)
        )
        for part, numbers, least in (("extent", kind.shape, 0), ("stride", kind.strides, -HIGHEST))
    )
    base = Term("address", (str(position),))
    return HostView(name, BY_MLIR[kind.element], shape, strides, base=base)


class Lowering(Views):
    """The op `dialect.name` is the method `dialect_name`. Async tokens are 0.

    `known` may give, by position, more than an argument's type says: an integer's value, or an
    array's extents and then its strides, with None for those that vary.
    """

    def __init__(
        self, program: Program, host: HostFunction, names: Sequence[str], known: Known
    ) -> None:
        super().__init__(program.index_bits)
        self.names = names
        self.types = [host.types[number] for number in host.body.arguments]
        self.sites: list[LaunchSite] = []
        self.watched: list[tuple[int, int]] = []  # the trace depends on whether these overlap
        self.arrays = self.buffers = 0
        self._program, self._types = program, host.types
        self._values: dict[int, Value] = {}
        self._run(host.body, [self._argument(i, known.get(i)) for i in range(len(names))])

    def _argument(self, position: int, known: int | Sequence[int | None] | None) -> Value:
        name, kind = self.names[position], self.types[position]
        if isinstance(known, int):
            return known
        if not isinstance(kind, MemrefType):
            dtype = BY_MLIR[kind]
            number = self.let(Term("scalar", (str(position), dtype), *range_of(dtype)), dtype)
            is_wide = dtype.is_integer and dtype.bits == 64
            return self.narrow_index(number, name, None) if is_wide and self.narrow else number
        if known:
            pairs = zip((*kind.shape, *kind.strides), known, strict=True)
            numbers, rank = [n if typed is None else typed for typed, n in pairs], len(kind.shape)
            kind = replace(kind, shape=(*numbers[:rank],), strides=(*numbers[rank:],))
        view = given_view(position, name, kind)
        shape, strides = (tuple(map(self.let, each)) for each in (view.shape, view.strides))
        view = replace(view, shape=shape, strides=strides, base=self.let(view.base))
        self.arrays = self.buffers = self.buffers + 1
        return self.whole(replace(view, buffer=self.arrays - 1))

    def _run(self, block: HostBlock, arguments: Sequence[Value]) -> list[Value]:
        """The operands of the block's terminator."""
        self._values.update(zip(block.arguments, arguments, strict=True))
        for op in block.ops:
            operands = [self._values.get(number, 0) for number in op.operands]
            if op.name in _TERMINATORS:
                return operands
            handler: Callable[..., Any] = getattr(self, op.name.replace(".", "_"), self._scalar)
            made = handler(op, self._types[op.results[0]] if op.results else None, *operands)
            results = made if isinstance(made, list) else [0 if made is None else made]
            self._values.update(zip(op.results, results, strict=False))
        return []

    # Scalars

    def _scalar(self, op: HostOp, _: object, *operands: Int) -> Int:
        types = [self._types[number] for number in (*op.operands[:1], *op.results)]
        is_scalar = len(types) == 2 and all(kind in BY_MLIR for kind in types)
        if not (is_scalar and op.name.startswith(("arith.", "math."))):
            raise TraceError(f"{op.name} cannot run on the host; move it into a kernel", op.line)
        return self.scalar(op, operands, *(BY_MLIR[kind] for kind in types))

    def arith_constant(self, op: HostOp, kind: str) -> Int:
        if (dtype := BY_MLIR.get(kind)) is None:
            raise TraceError("the host computes on scalars; move this into a kernel", op.line)
        number = scalars.held(op.attributes["value"], dtype)
        if isinstance(number, int):
            return number
        return Term("real", (scalars.DOUBLE.pack(number), dtype))

    def arith_select(self, op: HostOp, kind: str, condition: Int, a: Value, b: Value) -> object:
        pairs = zip(_parts(a), _parts(b), strict=True)
        dtype = BY_MLIR.get(kind, dtypes.i64)
        return _with_parts(a, (self.let(select(condition, *pair), dtype) for pair in pairs))

    def ub_poison(self, op: HostOp, kind: MemrefType | str) -> Value:
        if not isinstance(kind, MemrefType):
            return 0
        zeros = (0,) * len(kind.shape)
        return HostView("a view", BY_MLIR[kind.element], zeros, zeros)

    def builtin_unrealized_conversion_cast(self, op: HostOp, kind: str, *operands: Value) -> object:
        first, second, *_ = *operands, None
        if isinstance(first, HostView) and isinstance(second, HostView):
            self._compare(op, first, second)
        elif "nvdsl.im2col" in op.attributes and isinstance(first, HostView):
            return self._im2col_map(op, kind, first, (*_parts(operands[1:]),))
        return list(operands)

    def _compare(self, op: HostOp, first: HostView, second: HostView) -> None:
        if "nvdsl.watched" in op.attributes:
            assert isinstance(first.buffer, int) and isinstance(second.buffer, int)
            if (pair := (first.buffer, second.buffer)) not in self.watched:
                self.add("watch", self.overlap(first, second), len(self.watched))
                self.watched.append(pair)
        elif (message := op.attributes.get("nvdsl.apart")) is not None:
            holds = (first.buffer >= self.arrays) | (second.buffer >= self.arrays)
            if "nvdsl.may_coincide" in op.attributes:
                holds |= self.coincide(first, second)
            holds |= equal(self.overlap(first, second), 0)
            self.require(holds, ArgumentError, message, op.line, "placed")

    # Control flow

    def _variables(self, numbers: Sequence[int], like: Sequence[Value]) -> list[Value]:
        """New variables for the values with these numbers."""
        made = []
        for number, value in zip(numbers, like, strict=True):
            dtype = BY_MLIR.get(self._types[number], dtypes.i64)
            made.append(_with_parts(value, (self.variable(dtype) for _ in _parts(value))))
        return made  # type: ignore[return-value]

    def _assign(self, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        """All at once, since a loop may swap what it carries."""
        pairs = list(zip(_parts((*targets,)), _parts((*sources,)), strict=True))
        copies = [self.variable(self.variables[str(to.operands[0])]) for to, _ in pairs]  # type: ignore[union-attr]
        for copy, (_, source) in zip(copies, pairs, strict=True):
            self.add("set", copy, source)
        for copy, (target, _) in zip(copies, pairs, strict=True):
            self.add("set", target, copy)

    def cf_assert(self, op: HostOp, _: object, holds: Int) -> None:
        self.require(holds, ArgumentError, op.attributes["msg"].replace(MARK, ""), op.line)

    def scf_if(self, op: HostOp, _: object, condition: Int) -> list[Value]:
        if not isinstance(condition, Term):
            return self._run(op.regions[0 if condition else 1], [])
        results: list[Value] = []
        for holds, region in zip((condition, equal(condition, 0)), op.regions, strict=True):
            with self.block("if", holds):
                yielded = self._run(region, [])
                results = results or self._variables(op.results, yielded)
                self._assign(results, yielded)
        return results

    def scf_for(
        self, op: HostOp, _: object, start: Int, stop: Int, step: Int, *first: Value
    ) -> list[Value]:
        message = f"a loop has the step {step}; it must be positive"
        self.require(step > 0, ArgumentError, message, op.line)
        position, carried = self.variable(), self._variables(op.results, first)
        self._assign([position, *carried], [start, *first])
        with self.block("loop"):
            self.add("leave unless", position < stop)
            inside = narrowed(position, *range_of(BY_MLIR[self._types[op.operands[0]]]))
            yielded = self._run(op.regions[0], [inside, *carried])
            self._assign([position, *carried], [position + step, *yielded])
        return carried

    def scf_while(self, op: HostOp, _: object, *first: Value) -> list[Value]:
        before, after = op.regions
        carried = self._variables(before.arguments, first)
        self._assign(carried, first)
        with self.block("loop"):
            goes_on, *forwarded = self._run(before, carried)
            self.add("leave unless", goes_on)
            self._assign(carried, self._run(after, forwarded))
        return forwarded

    # Memory

    def memref_load(self, op: HostOp, *_: object) -> None:
        raise TraceError(
            "an array's elements are on the device, so only a kernel can read or write them; "
            "move this into a kernel, or pass the value as a scalar",
            op.line,
        )

    memref_store = memref_load

    def gpu_wait(self, op: HostOp, *_: object) -> None:
        """Steps run in order on one stream, so there is nothing to wait for."""

    gpu_host_register = gpu_host_unregister = gpu_wait

    def _use(self, op: HostOp, view: HostView, *, written: bool) -> None:
        message = f"{view.name} is used after gpu.dealloc"
        self.require(("freed", view.buffer) not in self.done, MemoryAccessError, message, op.line)
        self.add("write" if written else "use", view.buffer)

    def gpu_alloc(self, op: HostOp, kind: MemrefType, *operands: Int) -> HostView:
        shape = merged(kind.shape, op.grouped([*operands])[1])
        message = f"an allocation has the negative shape {shape}"
        self.require(every(extent >= 0 for extent in shape), ArgumentError, message, op.line)
        shape = tuple(narrowed(extent, 0, HIGHEST) for extent in shape)
        packed: list[Int] = [1]
        for extent in shape[:0:-1]:
            packed.insert(0, self.let(packed[0] * extent))
        strides = (*packed,) if None in kind.strides else merged(kind.strides, ())
        name = f"scratch (line {op.line.number})" if op.line else "scratch"
        view = self.whole(HostView(name, BY_MLIR[kind.element], shape, strides), op.line)
        self.memref_cast(op, kind, view)
        start, size = self.variable(), view.dtype.itemsize
        self.add("allocate", start, (view.high - view.low) * size, name)
        self.buffers += 1
        return replace(view, buffer=self.buffers - 1, base=self.let(start - view.low * size))

    def gpu_dealloc(self, op: HostOp, _: object, *operands: HostView) -> None:
        view = operands[-1]
        message = f"{view.name} is the caller's, so it cannot be freed"
        self.require(view.buffer >= self.arrays, MemoryAccessError, message, op.line)
        self._use(op, view, written=False)
        self.done["freed", view.buffer] = True

    def gpu_memcpy(self, op: HostOp, _: object, *operands: HostView) -> None:
        target, source = operands[-2:]
        self.require(
            every(map(equal, target.shape, source.shape)),
            ArgumentError,
            f"{source.name} of shape {source.shape} is copied to {target.name} of shape "
            f"{target.shape}; the shapes must be equal",
            op.line,
        )
        self._use(op, source, written=False)
        self._use(op, target, written=True)
        self.add("copy", target.term, source.term)

    def memref_copy(self, op: HostOp, _: object, source: HostView, target: HostView) -> None:
        self.gpu_memcpy(op, None, target, source)

    def gpu_memset(self, op: HostOp, _: object, *operands: Value) -> None:
        target, value = operands[-2:]
        assert isinstance(target, HostView) and isinstance(value, (Term, int))
        self._use(op, target, written=True)
        self.add("fill", target.term, _bits(value, target.dtype))

    # Launches

    def _map(self, op: HostOp, kind: str, view: HostView, window: Ints = ()) -> HostMap:
        modes = dict(_MODE.findall(kind))
        box = tuple(map(int, _BOX.findall(kind)[0].split("x")[:-1]))
        swizzle, promotion = (_bytes_in(modes.get(name, "")) for name in ("swizzle", "l2promo"))
        fill_nan, dtype = modes.get("oob") == "nan", view.dtype
        rules = {
            "interleaved layouts are not supported": modes.get("interleave", "none") == "none",
            f"the box {box} must have the same rank": len(box) == len(view.shape) or bool(window),
            f"NaN fill needs a float of 16 bits or more, not {dtype}": not fill_nan
            or (dtype.is_float and dtype.bits >= 16),
        }
        for rule, holds in rules.items():
            self.limit(holds, f"TMA over {view.name} of shape {view.shape}: {rule}", op.line)
        hopper.check_tma_box(box[1:] if window else box, dtype.itemsize, swizzle, op.line)
        zeros, im2col = (0,) * len(view.shape), PixelBox((), (), ()) if window else None
        array = View(view.name, dtype, 0, 0, zeros, zeros)
        fixed = TensorMap(array, box, swizzle, promotion, fill_nan, im2col)
        return HostMap(view, window, fixed, op.line)

    def nvgpu_tma_create_descriptor(
        self, op: HostOp, kind: str, view: HostView, *_: Int
    ) -> HostMap:
        return self._map(op, kind, view)

    def _im2col_map(self, op: HostOp, kind: str, view: HostView, numbers: Ints) -> HostMap:
        axes = len(numbers) // 4
        lower, upper, steps, reach = (numbers[i * axes :][:axes] for i in range(4))
        made = self._map(op, kind, view, (*lower[::-1], *upper[::-1], 1, *steps[::-1], 1))
        geometry = made.fixed.box[0], lower, upper, steps, reach
        hopper.check_im2col(view.name, view.shape, *geometry, op.line, self.limit)
        return made

    def gpu_launch_func(self, op: HostOp, _: object, *operands: Value) -> None:
        groups = op.grouped([*operands])
        geometry = (*_parts(tuple(extent for (extent,) in groups[1:7])),)
        kernel = self._program.kernels[op.attributes["kernel"]]
        grid, line = geometry[:3], kernel.line or op.line
        hopper.check_grid(grid, kernel.cluster, line, self.limit)
        hopper.check_block(geometry[3:], line, self.limit)
        hopper.check_shared_bytes(kernel.shared_bytes, line)
        size, most = parameters.total_bytes(kernel), hopper.PARAMETER_BYTES
        message = f"the kernel's parameters take {size:,} bytes; the limit is {most:,}"
        self.limit(size <= most, message, line)
        site, numbers = LaunchSite(kernel, []), list[Int]()
        with self.block("if", every(differs(extent, 0) for extent in grid)):
            for parameter, value in zip(kernel.parameters, groups[_KERNEL_OPERANDS], strict=True):
                if isinstance(value, HostMap):
                    layout = self.tma_layout(value.view, value.line, parameter.written)
                    self._use(op, value.view, written=parameter.written)
                    numbers.append(Term("tensor map", (value.fixed, *layout, value.window)))
                    site.arguments.append(value.fixed)
                elif isinstance(value, HostView):
                    numbers += self._passed_array(op, parameter, value)
                    site.arguments.append(View(value.name, value.dtype, 0, 0, (), ()))
                else:
                    numbers.append(self._passed_scalar(op, parameter.dtype, value))
                    site.arguments.append(None)
            self.add("launch", site, len(self.sites), geometry, (*numbers,))
        self.sites.append(site)

    def _passed_array(self, op: HostOp, parameter: Parameter, view: HostView) -> list[Int]:
        self._use(op, view, written=parameter.written)
        self.require_aligned(view, max(parameter.alignment, view.dtype.itemsize), op.line)
        indices = view.offset, *view.shape, *view.strides
        return [view.base, view.base, *(wrapped(n, self._program.index_bits) for n in indices)]

    def _passed_scalar(self, op: HostOp, dtype: DType, value: Int) -> Int:
        if dtype is dtypes.index and self.narrow:
            return self.narrow_index(value, "an index", op.line)
        return _bits(value, dtype) if dtype.bits < 32 else value
