"""Which `index` values cannot be negative, so that unsigned ops give Python's result for them.

Such values come from MLIR's own builders, whose users expect `remui` and `ult` in the IR.
"""

from __future__ import annotations

import operator
from collections.abc import Callable

from mlir import ir

from nvdsl.core import dtypes
from nvdsl.core.dtypes import DType
from nvdsl.emit.ops import constant_value, defining_op

_LARGEST = 2**31 - 1  # past it, an index of 32 bits would wrap
_DEEPEST = 8
_IDS = {
    "gpu.thread_id": 1023,
    "gpu.block_dim": 1024,
    "gpu.block_id": _LARGEST,
    "gpu.grid_dim": _LARGEST,
}
_BOUNDS: dict[str, Callable[[int, int], int]] = {
    "arith.addi": operator.add,
    "arith.muli": operator.mul,
    "arith.divui": lambda dividend, divisor: dividend,
    "arith.remui": min,
}


def _upper_bound(x: ir.Value, depth: int) -> int | None:
    """A number that `x` never passes, if it is known to be 0 or more."""
    op, bound = defining_op(x), None
    if op is None:
        loop = x.owner.owner.operation
        if loop.name == "scf.for" and ir.Value(x.owner.arguments[0]) == ir.Value(x) and depth:
            if _upper_bound(loop.operands[0], depth - 1) is not None:
                bound = _upper_bound(loop.operands[1], depth - 1)
    elif op.name in _BOUNDS and depth:
        left, right = (_upper_bound(operand, depth - 1) for operand in op.operands)
        bound = None if left is None or right is None else _BOUNDS[op.name](left, right)
    else:
        bound = _IDS.get(op.name, constant_value(x))
    return bound if bound is not None and 0 <= bound <= _LARGEST else None


def are_natural(dtype: DType, *operands: ir.Value) -> bool:
    """Whether these are all `index` scalars that cannot be negative."""
    return dtype is dtypes.index and all(
        isinstance(x.type, ir.IndexType) and _upper_bound(x, _DEEPEST) is not None for x in operands
    )
