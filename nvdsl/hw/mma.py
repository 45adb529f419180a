"""`mma.sync`: the matrix multiply of one warp, on fragments in its registers."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt
from mlir import ir

from nvdsl.core import dtypes, hopper
from nvdsl.core.dtypes import DType, DTypeLike
from nvdsl.core.errors import ArgumentError, TraceError
from nvdsl.core.layouts import Layout, Mode
from nvdsl.emit.mma import NAMES, OPERANDS, Instruction
from nvdsl.emit.ops import elements, from_elements, pick, value
from nvdsl.hw.matrices import load_matrix, moves_as_matrices, require_whole_warps
from nvdsl.hw.tiles import Tile
from nvdsl.lang.fragment import Fragment, FragmentSource
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.memref import static_shape
from nvdsl.lang.values.number import Number

Element = TypeVar("Element", bound=np.generic)
MmaOperand: TypeAlias = Fragment | Tile | Array

_GROUP, _KEPT = 4, 2  # a sparse row keeps two of every four elements
_METADATA_COLUMNS = 16  # that one u16 describes


def _by_quads(rows: int, columns: int, run: int, step_rows: int) -> Layout:
    """Four lanes share a row, and each holds `run` neighbours at a time.

    Values go one instruction's rows at a time. Then each `ldmatrix` fills registers that an
    `mma.sync` takes together, and ptxas need not move them.
    """
    halves = [Mode(2, 0, 8)] if step_rows == 16 else []
    chunks = Mode(columns // (4 * run), 1, 4 * run)
    steps = Mode(rows // step_rows, 0, step_rows)
    threads = (Mode(4, 1, run), Mode(8, 0, 1))
    return Layout((rows, columns), threads, (Mode(run, 1, 1), *halves, chunks, steps))


# m8n8k4 in f16 is four products, one for each value of a lane's bits 2 and 3. Here bit 2 picks
# 8 rows and bit 3 picks 8 columns, so that together they are one product of 16 x 16 x 4.


def _quartered_operand(rows: int, tile_k: int, *, is_a: bool) -> Layout:
    quarter = (Mode(2, 0, 8), Mode(2, None))
    return Layout(
        (rows, tile_k),
        threads=(Mode(4, 0, 1), *(quarter if is_a else quarter[::-1]), Mode(2, 0, 4)),
        values=(Mode(4, 1, 1), Mode(rows // 16, 0, 16), Mode(tile_k // 4, 1, 4)),
    )


def _quartered_accumulator(rows: int, columns: int, dtype: DType) -> Layout:
    if dtype is dtypes.f16:
        lanes, values = [Mode(4, 0, 1)], [Mode(8, 1, 1)]
    else:
        lanes = [Mode(2, 0, 1), Mode(2, 1, 2)]
        values = [Mode(2, 1, 1), Mode(2, 0, 2), Mode(2, 1, 4)]
    return Layout(
        (rows, columns),
        threads=(*lanes, Mode(2, 0, 8), Mode(2, 1, 8), Mode(2, 0, 4)),
        values=(*values, Mode(rows // 16, 0, 16), Mode(columns // 16, 1, 16)),
    )


def _type_name(given: DTypeLike) -> str:
    if isinstance(given, str) and given in OPERANDS:
        return given
    name = None if isinstance(given, str) else NAMES.get(dtypes.as_dtype(given))
    if name is None:
        raise TraceError(f"mma.sync multiplies {', '.join(OPERANDS)}, not {given!r}")
    return name


def _lanes(fragment: Fragment, one: Layout) -> Callable[[int, int], list[int]]:
    """For a block of `fragment` that has the shape of `one`, its values in `one`'s order."""
    lanes = {position: lane for lane, position in enumerate(fragment.layout.positions)}

    def block(*index: int) -> list[int]:
        corner = list(map(operator.mul, index, one.shape))
        return [lanes[tuple(map(operator.add, corner, at))] for at in one.positions]

    return block


@dataclass(frozen=True)
class MMA:
    """One form of `mma.sync`, such as `MMA("m16n8k16", nv.f16)`. Whole warps use it together.

    `a` and `b` are types, or "tf32", "s4", "u4" or "b1". Fragments may be any multiple of the
    instruction's shape. Those of 4 bits or 1 hold u8, packed along K with the low bits first.
    """

    shape: str
    a: DTypeLike
    b: DTypeLike | None = None
    _: KW_ONLY
    accumulator: DTypeLike | None = None
    sparse: bool = False
    saturate: bool = False
    xor: bool = False

    def __post_init__(self) -> None:
        self._instruction.check()

    @property
    def _instruction(self) -> Instruction:
        found = re.fullmatch(r"m(\d+)n(\d+)k(\d+)", str(self.shape))
        if found is None:
            raise TraceError(f'an MMA\'s shape is spelled like "m16n8k16", not {self.shape!r}')
        m, n, k = map(int, found.groups())
        a, b = _type_name(self.a), _type_name(self.a if self.b is None else self.b)
        total = OPERANDS[a].accumulators[0] if self.accumulator is None else self.accumulator
        options = (self.sparse, self.saturate, self.xor)
        return Instruction((m, n, k), a, b, dtypes.as_dtype(total), *options)

    @property
    def _is_quartered(self) -> bool:
        return self._instruction.a == "f16" and self._instruction.shape == (8, 8, 4)

    def _dtype(self, role: str) -> DType:
        form = self._instruction
        a, b = (OPERANDS[name].storage for name in (form.a, form.b))
        return {"a": a, "b": b, "c": form.accumulator, "metadata": dtypes.u16}[role]

    def _step(self, role: str) -> tuple[int, int]:
        """The shape of an operand of one instruction, in the elements that store it."""
        form = self._instruction
        m, n, k = (16, 16, 4) if self._is_quartered else form.shape
        tile_k = k // OPERANDS[form.a].packed
        steps = {"a": (m, tile_k // 2 if form.sparse else tile_k), "b": (tile_k, n), "c": (m, n)}
        steps |= {"metadata": (m, k // _METADATA_COLUMNS)} if form.sparse else {}
        if role not in steps:
            raise TraceError(f"this MMA has the operands {', '.join(steps)}, not {role!r}")
        return steps[role]

    def layout(self, role: str, shape: Sequence[int] | None = None) -> Layout:
        """That of "a" [M, K], "b" [K, N], "c" [M, N] or "metadata"; by default, for one step."""
        step = self._step(role)
        extents = step if shape is None else static_shape(shape, "a fragment")
        hopper.require(
            len(extents) == 2 and not any(map(operator.mod, extents, step)),
            f"{role} has the shape {extents}; {self.shape} takes multiples of {step}",
        )
        rows, columns = extents[::-1] if role == "b" else extents
        dtype = self._dtype(role)
        if role == "metadata":
            sharing = step[1]  # how many lanes of each four supply it
            threads = (Mode(sharing, 1, 1), Mode(4 // sharing, None), Mode(8, 0, 1))
            values = (Mode(rows // 8, 0, 8), Mode(columns // sharing, 1, sharing))
            return Layout(extents, threads, values)
        if role == "c" and self._is_quartered:
            return _quartered_accumulator(rows, columns, dtype)
        if self._is_quartered:
            layout = _quartered_operand(rows, columns, is_a=role == "a")
        else:
            run = 2 if role == "c" else max(4 // dtype.itemsize, 1)
            layout = _by_quads(rows, columns, run, step[role == "b"])
        return layout.transposed() if role == "b" else layout

    def zeros(self, shape: Sequence[int]) -> Fragment:
        """An accumulator."""
        return Fragment.full(self.layout("c", shape), 0, self._dtype("c"))

    def load(self, role: str, source: Tile | Array) -> Fragment:
        """All of a tile or array as that operand: by `ldmatrix` where it can be used."""
        if not isinstance(source, (FragmentSource, Array)):
            raise TraceError(f"an MMA loads from a tile or an array, not {source!r}")
        layout = self.layout(role, source.shape)
        self._check_dtype(role, source)
        is_shared = not isinstance(source, Array) or source.is_shared
        if is_shared and moves_as_matrices(layout, source):
            return load_matrix(layout, source)
        return Fragment.load(layout, source)

    def _check_dtype(self, role: str, operand: MmaOperand) -> None:
        if operand.dtype is not self._dtype(role):
            raise TraceError(f"{role} is {operand!r}; this MMA takes {self._dtype(role)} there")

    def _operand(self, role: str, given: MmaOperand) -> Fragment:
        if not isinstance(given, Fragment):
            return self.load(role, given)
        self._check_dtype(role, given)
        have, need = given.layout, self.layout(role, given.shape)
        if have.threads != need.threads or set(have.positions) != set(need.positions):
            raise TraceError(
                f'{given!r} is not laid out as this MMA\'s {role}; load it with its load("{role}", '
                f'...) or its layout("{role}", {given.shape})'
            )
        return given

    def __call__(
        self,
        a: MmaOperand,
        b: MmaOperand,
        c: MmaOperand | None = None,
        *,
        metadata: MmaOperand | None = None,
    ) -> Fragment:
        """`a @ b + c`. An operand that is a tile or an array is loaded first.

        If sparse, `a` and `metadata` are as `pack_sparse` gives them.
        """
        form = self._instruction
        require_whole_warps("mma.sync")
        if form.sparse == (metadata is None):
            raise TraceError("metadata= goes with an MMA that has sparse=True, and only with that")
        optional = [(role, x) for role, x in (("c", c), ("metadata", metadata)) if x is not None]
        operands = {role: self._operand(role, x) for role, x in [("a", a), ("b", b), *optional]}
        if c is None:
            operands["c"] = self.zeros((operands["a"].shape[0], operands["b"].shape[1]))
        counts = {
            role: tuple(map(operator.floordiv, operand.shape, self._step(role)))
            for role, operand in operands.items()
        }
        (m, k), n = counts["a"], counts["b"][1]
        needed = {"a": (m, k), "b": (k, n), "c": (m, n), "metadata": (m, k)}
        if any(counts[role] != needed[role] for role in counts):
            listed = ", ".join(f"{role} is {operand!r}" for role, operand in operands.items())
            raise TraceError(f"the shapes of an MMA's operands disagree: {listed}")

        lanes = {role: _lanes(operand, self.layout(role)) for role, operand in operands.items()}

        def block(role: str, *index: int) -> ir.Value:
            return pick(operands[role].values, lanes[role](*index))

        sums = elements(operands["c"].values)
        # K outermost, so that an instruction never waits for the one just before it.
        for step, i, j in itertools.product(range(k), range(m), range(n)):
            places, indices = lanes["c"](i, j), None
            if form.sparse:
                pair = block("metadata", i, step)
                indices = elements(value("vector.bitcast", "vector<1xi32>", pair))[0]
            before = from_elements([sums[place] for place in places])
            after = form.run(block("a", i, step), block("b", step, j), before, indices)
            for place, total in zip(places, after, strict=True):
                sums[place] = total
        return Fragment(operands["c"].layout, Number(from_elements(sums), form.accumulator))


def pack_sparse(a: npt.NDArray[Element]) -> tuple[npt.NDArray[Element], npt.NDArray[np.uint16]]:
    """A NumPy matrix with at most two non-zeros in each four of a row, as `mma.sp` takes it.

    Returns the kept values [M, K / 2], and metadata [M, K / 16]: two bits for each value's place
    among its four, low bits first.
    """
    if not isinstance(a, np.ndarray):
        raise ArgumentError(f"a is a {type(a).__name__}; pack_sparse takes a NumPy array")
    if a.ndim != 2 or a.shape[1] % _METADATA_COLUMNS:
        raise ArgumentError(
            f"a has the shape {a.shape}; it must be a matrix whose columns are a multiple of "
            f"{_METADATA_COLUMNS}"
        )
    rows, columns = a.shape
    groups = a.reshape(rows, columns // _GROUP, _GROUP)
    for row, group in np.argwhere((groups != 0).sum(axis=2) > _KEPT)[:1]:
        raise ArgumentError(
            f"a[{row}, {_GROUP * group}:{_GROUP * (group + 1)}] is {groups[row, group]}; "
            f"at most {_KEPT} of each {_GROUP} may differ from zero"
        )
    places = np.sort(np.argsort(groups == 0, axis=2, kind="stable")[..., :_KEPT], axis=2)
    values = np.take_along_axis(groups, places, axis=2).reshape(rows, columns // 2)
    fields = places.reshape(rows, columns // _METADATA_COLUMNS, 8) << np.arange(0, 16, 2)
    return values, fields.sum(axis=2).astype(np.uint16)
