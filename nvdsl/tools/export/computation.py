"""A host function's scalars, control flow and views as C, with the planner's checks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nvdsl.call.interception import PlannedCall
from nvdsl.core import dtypes
from nvdsl.core.dtypes import BY_MLIR, DType
from nvdsl.core.errors import CompileError
from nvdsl.core.program import ArrayType
from nvdsl.runtime.host import planner, scalars
from nvdsl.runtime.host.signature import Argument
from nvdsl.runtime.host.steps import Block, MemrefType, Op
from nvdsl.tools.export import arithmetic, spelling
from nvdsl.tools.export.magnitudes import Magnitudes
from nvdsl.tools.export.spelling import braces

TOO_WIDE = "needs 64-bit indices; export with an example that is large enough to need them"


def require(holds: str, code: str, message: str) -> str:
    return f"REQUIRE({holds}, NVDSL_{code}, {spelling.string(message)});"


def new_view(base: object, dtype: DType, shape: Sequence[object], strides: Sequence[object]) -> str:
    fields = base, dtype.itemsize, 0, 0, 0, len(shape), braces(shape), braces(strides)
    return f"(view){braces(fields)}"


class Computation:
    """The op `dialect.name` is the method `dialect_name`. Value number n is the variable `vn`."""

    def __init__(self, call: PlannedCall, number_of: Callable[[str], int]) -> None:
        """`number_of` gives a kernel's place in the launcher's table, from its module's name."""
        self._program, host = call.build.lowered
        self._types, self._number_of = host.types, number_of
        self._narrow = self._program.index_bits == 32
        self._limit = "NARROW_LIMIT" if self._narrow else "WIDE_LIMIT"
        self._magnitudes = Magnitudes()
        self._lines: list[str] = []
        self._depth = 1
        self._place = ""
        self._names: dict[int, str] = {}  # of views and tensor maps, for messages
        self._arguments = host.body.arguments
        passed = [each for each in call.arguments if each.type is not None]
        for number, argument in zip(self._arguments, passed, strict=True):
            if isinstance(argument.type, ArrayType):
                self._check_array(number, argument, call.reads_alignment)
            elif self._types[number] in ("i64", "index") and self._narrow:
                self._require(
                    f"fits_32_bits(v{number})", "TOO_LARGE", f"{argument.name} {TOO_WIDE}"
                )
        self._block(host.body)

    def text(self, name: str) -> str:
        parameters = ["pass *p", *(f"{self._c_type(n)} v{n}" for n in self._arguments)]
        head = f"static nvdsl_status {name}({', '.join(parameters)}) {{"
        return "\n".join([head, *self._lines, "    return success();", "}"])

    def _add(self, *lines: str) -> None:
        for line in lines:
            self._depth -= line.startswith("}")
            self._lines.append("    " * self._depth + line)
            self._depth += line.endswith("{")

    def _require(self, holds: str, code: str, message: str) -> None:
        self._add(require(holds, code, message + self._place))

    def _driver(self, call: str, doing: str) -> None:
        self._add(f"DRIVER({call}, {spelling.string(f'{doing} failed{self._place}')});")

    def _c_type(self, number: int) -> str:
        kind = self._types[number]
        if isinstance(kind, MemrefType) or kind.startswith("memref"):
            return "view"
        if kind.startswith(("!nvgpu.tensormap", "!llvm.ptr")):
            return "tensor_map"
        return arithmetic.held_type(BY_MLIR.get(kind, dtypes.i64))  # a token is a number too

    def _define(self, number: int, expression: str | None = None) -> None:
        kind = self._c_type(number)
        self._add(f"{kind} v{number} = {expression or '{0}'};")

    def _name(self, number: int) -> str:
        return self._names.get(number, "an array")

    def _dtype(self, number: int) -> DType:
        kind = self._types[number]
        if isinstance(kind, MemrefType):
            return BY_MLIR[kind.element]
        return BY_MLIR[kind.removeprefix("memref<*x").partition(",")[0].removesuffix(">")]

    def _check_array(self, number: int, argument: Argument, reads_alignment: bool) -> None:
        v, name, kind = f"v{number}", argument.name, argument.type
        assert isinstance(kind, ArrayType)
        self._names[number] = name
        rules = {f"{v}.base || is_empty(&{v})": "must not be null"}
        for axis, extent in enumerate(kind.shape):
            test = ">= 0" if extent is None else f"== {spelling.integer(extent)}"
            rules[f"{v}.shape[{axis}] {test}"] = f"must have shape[{axis}] {test}"
        if kind.strides is None:
            rules[f"take_packed_strides(&{v})"] = "must be contiguous, in row-major order"
        for axis, stride in enumerate(kind.strides or ()):
            if stride is not None:
                test = f"take_stride(&{v}, {axis}, {spelling.integer(stride)})"
                rules[test] = f"must have strides[{axis}] == {stride}"
        for holds, rule in rules.items():
            self._require(holds, "BAD_ARGUMENT", f"{name} {rule}")
        self._require(f"is_within(&{v}, {self._limit})", "TOO_LARGE", f"{name} {TOO_WIDE}")
        self._add(f"{v} = bounded({v});")
        if reads_alignment and (found := argument.alignment):
            known = kind.strides or argument.value.strides
            unit = max((axis for axis, stride in enumerate(known) if stride == 1), default=-1)
            tests = [f"address(&{v}) % {found.start} == 0"]
            tests += [f"strides_divide(&{v}, {unit}, {found.strides})"] * bool(found.strides)
            tests += [f"{v}.shape[{unit}] * {v}.item_bytes % {found.rows} == 0"] * (unit >= 0)
            self._require(
                " && ".join(tests),
                "BAD_ARGUMENT",
                f"{name} must be as aligned as the example: its start to {found.start} bytes, its "
                f"strides to {found.strides or 1} and its rows to {found.rows}",
            )

    def _block(self, block: Block) -> Sequence[int]:
        """The operands of the block's terminator."""
        for op in block.ops:
            if op.name in planner.TERMINATORS:
                return op.operands
            self._place = spelling.place(op.line)
            self._magnitudes.note(op)
            for number in op.results:
                if op.operands and op.operands[0] in self._names:
                    self._names[number] = self._names[op.operands[0]]
            handler = getattr(self, op.name.replace(".", "_"), self._scalar)
            results = list(handler(op, [f"v{number}" for number in op.operands]) or ())
            if not op.regions:
                for position, number in enumerate(op.results):
                    self._define(number, results[position] if position < len(results) else None)
        return ()

    # Scalars

    def _scalar(self, op: Op, operands: list[str]) -> list[str]:
        dialect, _, name = op.name.partition(".")
        types = [BY_MLIR.get(self._types[number]) for number in (*op.operands[:1], *op.results)]
        result = None
        if dialect in ("arith", "math") and len(types) == 2 and types[0] and types[1]:
            predicate = op.attributes.get("predicate")
            result = arithmetic.evaluate(name, operands, types[0], types[1], predicate)
        if result is None:
            on = " and ".join(str(dtype) for dtype in dict.fromkeys(types) if dtype)
            raise CompileError(
                f"a C launcher cannot do {op.name}{on and f' on {on}'}; move it into a kernel",
                op.line,
            )
        if name in arithmetic.DIVISIONS:
            self._require(operands[1], "BAD_ARGUMENT", "these arguments make a divisor zero")
        if name in scalars.MAY_OVERFLOW and "nvdsl.wraps" not in op.attributes:
            self._check_overflow(op, name, operands)
        return [result]

    def _check_overflow(self, op: Op, name: str, operands: list[str]) -> None:
        kind = self._types[op.results[0]]
        if kind == "i32" and self._narrow and not self._magnitudes.is_safe_difference(op):
            self._require(arithmetic.fits(name, operands, 32), "TOO_LARGE", f"a size {TOO_WIDE}")
        elif kind == "i64" and name != "index_cast":
            rule = "these arguments make an integer overflow 64 bits"
            self._require(arithmetic.fits(name, operands, 64), "BAD_ARGUMENT", rule)

    def arith_constant(self, op: Op, operands: list[str]) -> list[str]:
        return [arithmetic.constant(op.attributes["value"], BY_MLIR[self._types[op.results[0]]])]

    def arith_select(self, op: Op, operands: list[str]) -> list[str]:
        return ["{} ? {} : {}".format(*operands)]

    def ub_poison(self, op: Op, operands: list[str]) -> None:
        """Its result is zero, as is each that a method does not give."""

    gpu_wait = gpu_host_register = gpu_host_unregister = gpu_dealloc = ub_poison

    # Control flow

    def _assign(self, targets: Sequence[int], sources: Sequence[int]) -> None:
        """All at once, since a loop may swap what it carries."""
        pairs = list(zip(targets, sources, strict=True))
        self._add(*(f"{self._c_type(to)} next{to} = v{source};" for to, source in pairs))
        self._add(*(f"v{to} = next{to};" for to in targets))

    def _declare(self, numbers: Iterable[int], sources: Sequence[str] = ()) -> None:
        for position, number in enumerate(numbers):
            self._define(number, sources[position] if sources else None)

    def cf_assert(self, op: Op, operands: list[str]) -> None:
        self._require(operands[0], "BAD_ARGUMENT", op.attributes["msg"])

    def scf_if(self, op: Op, operands: list[str]) -> None:
        self._declare(op.results)
        for opening, region in zip((f"if ({operands[0]}) {{", "} else {"), op.regions, strict=True):
            self._add(opening)
            self._assign(op.results, self._block(region))
        self._add("}")

    def scf_for(self, op: Op, operands: list[str]) -> None:
        (start, stop, step, *first), (i, *carried) = operands, op.regions[0].arguments
        self._require(f"{step} > 0", "BAD_ARGUMENT", "a loop's step must be positive")
        self._declare(carried, first)
        self._add(f"for (int64_t v{i} = {start}; v{i} < {stop}; v{i} += {step}) {{")
        self._assign(carried, self._block(op.regions[0]))
        self._add("}")
        self._declare(op.results, [f"v{number}" for number in carried])

    def scf_while(self, op: Op, operands: list[str]) -> None:
        before, after = op.regions
        self._declare(before.arguments, operands)
        self._declare(op.results)
        self._add("for (;;) {")
        goes_on, *forwarded = self._block(before)
        self._assign(op.results, forwarded)
        self._add(f"if (!v{goes_on}) break;")
        self._declare(after.arguments, [f"v{number}" for number in op.results])
        self._assign(before.arguments, self._block(after))
        self._add("}")

    # Views

    def memref_dim(self, op: Op, operands: list[str]) -> list[str]:
        v, axis = operands
        rule = f"{self._name(op.operands[0])} has no such axis"
        self._require(f"0 <= {axis} && {axis} < {v}.rank", "BAD_ARGUMENT", rule)
        return [f"{v}.shape[{axis}]"]

    def memref_cast(self, op: Op, operands: list[str]) -> list[str]:
        v, target = operands[0], self._types[op.results[0]]
        if isinstance(target, MemrefType):
            tests = [f"{v}.rank == {len(target.shape)}"]
            tests += [f"{v}.offset == {target.offset}"] * (target.offset is not None)
            for i, (extent, stride) in enumerate(zip(target.shape, target.strides, strict=True)):
                tests += [f"{v}.shape[{i}] == {extent}"] * (extent is not None)
                has_stride = f"({v}.strides[{i}] == {stride} || {v}.shape[{i}] <= 1)"
                tests += [has_stride] * (stride is not None)
            rule = f"is cast to shape {target.shape}, strides {target.strides} and offset"
            message = f"{self._name(op.operands[0])} {rule} {target.offset}, which it does not have"
            self._require(" && ".join(tests), "BAD_ARGUMENT", message)
        return operands

    def _require_aligned(self, number: int, boundary: int) -> None:
        holds = f"address(&v{number}) % {boundary} == 0 || is_empty(&v{number})"
        rule = f"{self._name(number)} must start on a {boundary}-byte boundary"
        self._require(holds, "BAD_ARGUMENT", rule)

    def memref_assume_alignment(self, op: Op, operands: list[str]) -> list[str]:
        self._require_aligned(op.operands[0], op.attributes["alignment"])
        return operands

    @staticmethod
    def _view_of(v: object, offset: object, shape: Sequence[Any], strides: Sequence[Any]) -> str:
        same = (f"{v}.{field}" for field in ("base", "item_bytes", "low", "high"))
        return f"(view){braces([*same, offset, len(shape), braces(shape), braces(strides)])}"

    def memref_subview(self, op: Op, operands: list[str]) -> list[str]:
        v, starts, sizes, steps = planner.slices(op, operands)
        offset, kept = f"{v}.offset", planner.kept_axes(op, self._types[op.results[0]].shape)
        for axis, (start, size, step) in enumerate(zip(starts, sizes, steps, strict=True)):
            rule = f"a view passes the end of axis {axis} of {self._name(op.operands[0])}"
            fits = f"slice_fits({start}, {size}, {step}, {v}.shape[{axis}])"
            self._require(fits, "OUT_OF_BOUNDS", rule)
            offset += f" + {start} * {v}.strides[{axis}]"
        strides = [f"{steps[axis]} * {v}.strides[{axis}]" for axis in kept]
        return [self._view_of(v, offset, [sizes[axis] for axis in kept], strides)]

    def memref_reinterpret_cast(self, op: Op, operands: list[str]) -> list[str]:
        v, (offset,), shape, strides = planner.slices(op, operands)
        made, name = f"view{op.results[0]}", self._name(op.operands[0])
        self._add(f"view {made} = {self._view_of(v, offset, shape, strides)};")
        inside = f"is_within(&{made}, WIDE_LIMIT) && stays_inside(&{made})"
        self._require(inside, "OUT_OF_BOUNDS", f"a view leaves {name}")
        self._require(f"is_within(&{made}, {self._limit})", "TOO_LARGE", f"a view {TOO_WIDE}")
        return [made]

    def memref_transpose(self, op: Op, operands: list[str]) -> list[str]:
        v, order = operands[0], [axis.removeprefix("d") for axis in op.attributes["permutation"]]
        shape, strides = ([f"{v}.{part}[{i}]" for i in order] for part in ("shape", "strides"))
        return [self._view_of(v, f"{v}.offset", shape, strides)]

    def memref_extract_strided_metadata(self, op: Op, operands: list[str]) -> list[str]:
        v, axes = operands[0], range(len(op.results) // 2 - 1)
        numbers = [f"{v}.{part}[{axis}]" for part in ("shape", "strides") for axis in axes]
        return [self._view_of(v, 0, (), ()), f"{v}.offset", *numbers]
