"""How large a host function's 32-bit integers can be, which spares its launcher needless checks."""

from __future__ import annotations

from nvdsl.runtime.host.steps import Op
from nvdsl.runtime.host.strides import NARROW_INDEX_LIMIT

_ANY = 2**31


class Magnitudes:
    """Bounds on absolute values, by value number. Ops are noted in program order."""

    def __init__(self) -> None:
        self._bounds: dict[int, int] = {}
        self._makers: dict[int, Op] = {}

    def note(self, op: Op) -> None:
        if len(op.results) == 1:
            self._makers[op.results[0]], self._bounds[op.results[0]] = op, self._bound(op)

    def is_safe_difference(self, op: Op) -> bool:
        """Those of a floor division and of `cdiv` on an extent are."""
        return op.name == "arith.subi" and self._bound(op) < _ANY

    def _bound(self, op: Op) -> int:
        bounds = [self._bounds.get(number, _ANY) for number in op.operands]
        match op.name:
            case "memref.dim":
                return NARROW_INDEX_LIMIT
            case "arith.constant" if isinstance(number := op.attributes["value"], int):
                return abs(number)
            case "arith.index_cast" | "arith.shrsi" | "arith.divsi":
                return bounds[0]
            case "arith.select":
                return max(bounds[1:])
            case "arith.subi":
                return bounds[0] if self._is_remainder(op) else min(sum(bounds), _ANY)
        return _ANY

    def _is_remainder(self, op: Op) -> bool:
        """Whether it is `a - a / b * b`."""
        a, product = op.operands[0], self._makers.get(op.operands[1])
        if product is None or product.name != "arith.muli":
            return False
        quotient, b = self._makers.get(product.operands[0]), product.operands[1]
        return quotient is not None and (quotient.name, *quotient.operands) == ("arith.divsi", a, b)
