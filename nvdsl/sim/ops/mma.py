"""`mma.sync` and `mma.sp`. The maps from lanes to elements are the PTX ISA's formulas.

Floats are summed exactly and rounded once, so the last bit may differ from the tensor cores'.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache

import numpy as np

from nvdsl.core.errors import KernelError
from nvdsl.sim.machine.decode import Op, handles
from nvdsl.sim.machine.strand import Step, Strand
from nvdsl.sim.ops.warp import collective
from nvdsl.sim.ops.wgmma import as_floats
from nvdsl.sim.values import NDArray, Registers, as_bytes, spread

_LANE = np.arange(32)[:, None]
_GROUP, _IN_GROUP = _LANE >> 2, _LANE % 4
_BITS = {"f64": 64, "tf32": 32, "f16": 16, "bf16": 16, "s8": 8, "u8": 8, "s4": 4, "u4": 4, "b1": 1}

# For each lane and each of its elements: which of the warp's products, the row and the column.
Places = tuple[int | NDArray, NDArray, NDArray]


@cache
def _a_places(m: int, count: int, bits: int) -> Places:
    register, within = divmod(np.arange(count), per_register := max(32 // bits, 1))
    chunk, lower = divmod(register, m // 8)
    return 0, _GROUP + 8 * lower, (4 * chunk + _IN_GROUP) * per_register + within


@cache
def _b_places(count: int, bits: int) -> Places:
    register, within = divmod(np.arange(count), per_register := max(32 // bits, 1))
    return 0, (4 * register + _IN_GROUP) * per_register + within, _GROUP


@cache
def _c_places(count: int) -> Places:
    i = np.arange(count)
    return 0, _GROUP + 8 * (i >> 1), 2 * _IN_GROUP + (i & 1)


def _four_products(a_layout: str, b_layout: str, half_sums: bool) -> tuple[Places, Places, Places]:
    """m8n8k4 in f16, where lanes 4p to 4p + 3 and the four 16 further on compute product p."""
    product, high, i, j = _GROUP % 4, _LANE // 16 * 4, np.arange(4), np.arange(8)
    a = (_IN_GROUP + high, i) if a_layout == "row" else (i + high, _IN_GROUP)
    b = (_IN_GROUP, i + high) if b_layout == "row" else (i, _IN_GROUP + high)
    c: tuple[NDArray, NDArray] = ((_LANE & 1) + (j & 2) + high, (j & 4) + (_LANE & 2) + (j & 1))
    c = (_IN_GROUP + high, j) if half_sums else c
    return (product, *a), (product, *b), (product, c[0], c[1])


def _numbers(data: NDArray, name: str) -> NDArray:
    """Each lane's bytes as its elements, in a type that holds their products exactly."""
    if name == "f64":
        return data.view(np.float64)
    bits = _BITS[name]
    if bits > 8:
        return as_floats(data, name).astype(np.float64)
    fields = data[..., None].astype(np.int64) >> np.arange(0, 8, bits) & (1 << bits) - 1
    fields = fields - (fields >> bits - 1 << bits) if name[0] == "s" else fields
    return fields.reshape(len(data), -1)  # type: ignore[no-any-return]


def _matrices(numbers: NDArray, places: Places, shape: tuple[int, int, int]) -> NDArray:
    """`[warps, products, rows, columns]` from `[lanes, elements]`."""
    by_warp = numbers.reshape(-1, 32, numbers.shape[1])
    matrices = np.zeros((len(by_warp), *shape), numbers.dtype)
    matrices[(slice(None), *places)] = by_warp
    return matrices


def _bytes(r: Registers, registers: list[int], lanes: int) -> NDArray:
    return np.hstack([as_bytes(r[register], lanes) for register in registers])


def _sparse_rows(op: Op, k: int) -> Callable[[Strand, Registers], NDArray]:
    """Reads, for each kept element of A, the row of B that it meets: `[warps, 16, k / 2]`."""
    metadata, selector = op.operand("sparseMetadata"), op.operand("sparsitySelector")
    ordered, line, suppliers = op.has("orderedMetadata"), op.line, k // 16

    def rows(strand: Strand, r: Registers) -> NDArray:
        first = int(r[selector]) * suppliers
        words = spread(r[metadata], strand.size).reshape(-1, 8, 4)[..., first : first + suppliers]
        # The low half of a group's word is for its row, and the high half for the row 8 below.
        halves = np.concatenate([words, words >> 16], axis=1)
        indices = (halves[..., None] >> np.arange(0, 16, 2) & 3).reshape(len(words), 16, -1, 2)
        low, high = indices[..., 0], indices[..., 1]
        for warp, row, group in np.argwhere(low >= high if ordered else low == high)[:1]:
            raise KernelError(
                f"mma.sp's metadata gives the places {indices[warp, row, group].tolist()} for "
                f"group {group} of row {row}; they must {'rise' if ordered else 'differ'}",
                line,
            )
        places = indices + 4 * np.arange(k // 4)[:, None]
        return places.reshape(len(words), 16, -1)  # type: ignore[no-any-return]

    return rows


@handles("nvvm.mma.sync", "nvvm.mma.sp.sync")
def _multiply(op: Op) -> Step:
    m, n, k = map(int, re.findall(r"= (\d+)", str(op.attribute("shape"))))
    a, b, c = (op.variadic(f"operand{name}") for name in "ABC")
    implied = str(op.dtype(op.operand_type(0))).replace("float", "f")
    a_type, b_type = (op.word(f"multiplicand{name}PtxType", implied) for name in "AB")
    sum_type = op.operand_type(len(a) + len(b))
    dtype, paired = op.dtype(sum_type), op.length(sum_type)
    sparse = op.name == "nvvm.mma.sp.sync"
    known = a_type in (("f16", "bf16") if sparse else _BITS)
    if not known or str(sum_type) not in str(op.result_type):
        raise op.unsupported(f"{op.name} of {a_type} and {sum_type} into {op.result_type}")
    bits, depth, products = _BITS[a_type], k // 2 if sparse else k, 1
    places = (_a_places(m, m * depth // 32, bits), _b_places(k * n // 32, bits), _c_places(m // 4))
    if (k, a_type) == (4, "f16"):
        places = _four_products(op.word("layoutA"), op.word("layoutB"), dtype == np.float16)
        products = 4
    rows_of_b = _sparse_rows(op, k) if sparse else None
    xor = a_type == "b1" and op.word("b1Op", "xor_popc") == "xor_popc"
    saturate, out, line = op.word("intOverflowBehavior") == "satfinite", op.result, op.line

    def action(strand: Strand, r: Registers) -> None:
        lanes = strand.size
        if lanes % 32:
            raise KernelError("mma.sync needs all 32 lanes of a warp", line)
        left = _matrices(_numbers(_bytes(r, a, lanes), a_type), places[0], (products, m, depth))
        right = _matrices(_numbers(_bytes(r, b, lanes), b_type), places[1], (products, k, n))
        if rows_of_b is not None:
            met = right[np.arange(len(right))[:, None, None], 0, rows_of_b(strand, r)]
            product = (left[:, 0, :, :, None] * met).sum(axis=2)[:, None]
        else:
            product = left @ (1 - right) + (1 - left) @ right if xor else left @ right
        total = product[(slice(None), *places[2])].reshape(lanes, -1) + _bytes(r, c, lanes).view(
            dtype
        )
        total = total.clip(-(2**31), 2**31 - 1) if saturate else total
        result = np.ascontiguousarray(total.T).astype(dtype)
        r[out] = tuple(result.reshape(-1, 2, lanes) if paired else result)

    return collective(op, "mma.sync", action)
