"""Loops: unrolled by Python, or traced into `scf.for` and `scf.while`.

What a device loop carries is found by tracing its body, seeing what changed, and tracing it
again with those values as the loop's arguments, until nothing else changes.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Sized
from functools import partial
from typing import Any

from mlir import ir

from nvdsl.core import dtypes
from nvdsl.core.errors import TraceError
from nvdsl.emit.ops import emit
from nvdsl.lang.flow.carried import Carried
from nvdsl.lang.flow.control import branch, run_time_region, skipped
from nvdsl.lang.flow.iterators import for_each
from nvdsl.lang.flow.presence import whole
from nvdsl.lang.flow.snapshot import Snapshot
from nvdsl.lang.protocols import DeviceIterable
from nvdsl.lang.trace import current, tentatively
from nvdsl.lang.values.affine import Affine
from nvdsl.lang.values.namesakes import to_int
from nvdsl.lang.values.number import (
    Boolean,
    Integer,
    Number,
    Scalar,
    cast,
    common_dtype,
    form_of,
    integer,
    known_value,
    truth,
    unsigned_quotient,
    where,
)

MOST_UNROLLED = 256
MOST_UNROLLED_NESTED = 16_384

Body = Callable[[Any], Any]
# Tells whether a `break` or `return` has run; None if there is none.
Stopped = Callable[[], Boolean] | None
# Makes a loop op from the carried values. Returns it, and the block that is to hold its body.
MakeLoop = Callable[[list[Any]], tuple[Any, Any]]


def _trace_loop(make: MakeLoop, body: Callable[[Any], list[Any]], *reaches: Any) -> None:
    """`body` gets its block's first argument, and returns what to yield before the carried."""
    carried = Carried(Snapshot(body, *reaches))
    while True:
        op, block = make(carried.operands(carried.initial))
        first, *arguments = block.arguments
        with tentatively() as keep:
            with run_time_region(block, carried.state):
                carried.bind(arguments)
                own = body(first)
                final, foreseen = carried.learn()
                emit("scf.yield", own, carried.operands(final) if foreseen else arguments)
            if foreseen:
                keep.append(True)
                carried.finish(list(op.results)[len(own) :], final)
                return
        current().abandoned.append(op)


def device_while(condition: Number, step: Callable[[], Any]) -> None:
    """Run `step` while the condition holds. Each step returns the next condition."""

    def make(values: list[Any]) -> tuple[Any, Any]:
        types = [x.type for x in (condition, *values)]
        op = emit("scf.while", condition, values, results=types, regions=2)
        test, block = (region.blocks.append(*types) for region in op.regions)
        with ir.InsertionPoint(test):
            emit("scf.condition", test.arguments[0], list(test.arguments))
        return op, block

    _trace_loop(make, lambda _: [cast(truth(step()), dtypes.bool_)])


class Range:
    """`range` as a device loop, whatever its arguments.

    `unroll` asks the compiler to unroll it that many times; 1 forbids unrolling.
    """

    _rises_safely = False

    def __init__(self, *bounds: Integer, unroll: int | None = None) -> None:
        if not 1 <= len(bounds) <= 3:
            raise TraceError(f"nv.range takes 1 to 3 arguments, not {len(bounds)}")
        if unroll is not None and not (isinstance(unroll, int) and unroll >= 1):
            raise TraceError(f"unroll is {unroll!r}; it must be a positive integer")
        self.start, self.stop, self.step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        for bound in bounds:
            if isinstance(bound, float) or not (known_value(bound) is not None or _is_whole(bound)):
                raise TraceError(f"a range takes integers, not {bound!r}")
        if known_value(self.step) == 0:
            raise TraceError("a range's step cannot be 0")
        self.unroll = unroll
        # Its items are Python's integers, so they have a sign even where the bounds have none.
        self.start, self.stop, self.step = bounds = tuple(
            to_int(x) if isinstance(x, Number) else int(x)
            for x in (self.start, self.stop, self.step)
        )
        self.dtype = common_dtype(*bounds)
        self.start, self.stop, self.step = (
            cast(x, self.dtype) if isinstance(x, Number) else int(x)
            for x in (self.start, self.stop, self.step)
        )
        self.backwards = False

    def __iter__(self) -> Iterator[Number]:
        raise TraceError(
            "a run-time range can only be the direct subject of a `for` statement, "
            "in a function whose source nvdsl can read"
        )

    def __reversed__(self) -> Range:
        other = copy.copy(self)
        other.backwards = not self.backwards
        return other

    def has(self, item: Scalar) -> Boolean:
        """`item in self`."""
        item = to_int(item) if isinstance(item, Number) and not item.dtype.is_float else item
        start, stop, step = self.start, self.stop, self.step
        rises_past, falls_past = (start <= item) & (item < stop), (stop < item) & (item <= start)
        return where(step > 0, rises_past, falls_past) & (item % step == start % step)

    def only_element(self) -> Number:
        """What decides its truth."""
        return cast(self.count() != 0, dtypes.bool_)

    def count(self) -> Integer:
        """How many times it runs."""
        start, stop, step = self.start, self.stop, self.step
        if not any(isinstance(x, Number) for x in (start, stop, step)):
            return len(range(start, stop, step))
        rising = step > 0
        low, high = where(rising, start, stop), where(rising, stop, start)
        # Unsigned, because the distance between two signed numbers may not fit in their type.
        span = cast(high, self.dtype) - low - 1
        stride = cast(abs(step), self.dtype)
        return where(low < high, unsigned_quotient(span, stride) + 1, 0)

    def trace_loop(self, body: Callable[[Number], object], stopped: Stopped = None) -> None:
        start, stop, step, dtype = self.start, self.stop, self.step, self.dtype
        stride, end = known_value(step), known_value(stop)
        multiple = math.gcd(form_of(start).multiple, form_of(step).multiple)
        if self.backwards:
            iterations = Range(cast(self.count(), dtype), unroll=self.unroll)
            iterations.trace_loop(lambda i: body(start + (iterations.stop - 1 - i) * step), stopped)
        elif stopped is not None:
            count, done = cast(self.count(), dtype), cast(0, dtype)

            def advance() -> Any:
                nonlocal done
                body(start + done * step)
                done = done + 1
                return (done != count) & ~cast(stopped(), dtypes.bool_)

            device_while(done != count, advance)
        elif dtype.is_signed and (
            stride == 1 or self._rises_safely or _cannot_overflow(end, stride)
        ):
            self._for(
                start, stop, step, lambda i: body(Number(i, dtype, Affine.unknown(None, multiple)))
            )
        else:
            self._for(0, self.count(), 1, lambda i: body(start + Number(i, dtype) * step))

    def _for(self, start: Any, stop: Any, step: Any, body: Body) -> None:
        bounds = [integer(x, self.dtype, "a range's bound") for x in (start, stop, step)]
        hint = "disable = true" if self.unroll == 1 else f"count = {self.unroll} : i32"
        annotation = self.unroll and f"#llvm.loop_annotation<unroll = <{hint}>>"

        def make(values: list[Any]) -> tuple[Any, Any]:
            types = [x.type for x in values]
            hints: dict[str, Any] = {"loop_annotation": annotation}
            op = emit("scf.for", bounds, values, results=types, regions=1, **hints)
            return op, op.regions[0].blocks.append(bounds[0].type, *types)

        def run(counter: Any) -> list[Any]:
            body(counter)
            return []

        _trace_loop(make, run)


class RisingRange(Range):
    """Its step is positive and cannot overflow, which spares the division that counts it."""

    _rises_safely = True


def _is_whole(x: Any) -> bool:
    return isinstance(x, Number) and x.dtype.is_integer and x.length is None


def _cannot_overflow(stop: int | None, step: int | None) -> bool:
    return stop is not None and step is not None and step > 0 and dtypes.i32.holds(stop + step)


class _Unrolling:
    """Refuses a Python loop as soon as it is plain that it would emit too much."""

    def __init__(self, length: int) -> None:
        self.trace = current()
        self.length = length
        self.emitting = 0

    def run(self, body: Callable[..., object], *item: object) -> None:
        trace, outer, values = self.trace, self.trace.unrolling, self.trace.values
        trace.unrolling *= max(self.length, 1)
        try:
            body(*item)
        finally:
            trace.unrolling = outer
        self.emitting += trace.values > values
        length = max(self.length, self.emitting)
        if self.emitting and (length > MOST_UNROLLED or length * outer > MOST_UNROLLED_NESTED):
            raise TraceError(
                f"this Python loop would be unrolled {length * outer:,} times"
                f"{' with those around it' if outer > 1 else ''}; the limit is {MOST_UNROLLED}, "
                f"or {MOST_UNROLLED_NESTED:,} for a nest. Use nv.range for a loop on the device"
            )


def unless(jumped: Any, rest: Callable[[], Any]) -> None:
    """Run the statements that follow a possible `break`, `continue` or `return`."""
    branch(jumped, skipped, rest)


def for_(iterable: Any, body: Body, stopped: Stopped = None) -> None:
    """A `for` statement. A `DeviceIterable` makes its own device loop."""
    if isinstance(iterable, DeviceIterable):
        iterable.trace_loop(body, stopped)
        return
    unrolling = _Unrolling(len(iterable) if isinstance(iterable, Sized) else 0)
    for_each(whole(iterable), partial(unrolling.run, body), stopped)


def while_(test: Callable[[], Any], body: Callable[[], Any], stopped: Stopped = None) -> None:
    """A `while` statement. Python runs it for as long as its condition is known."""

    def goes_on() -> Any:
        return branch(stopped is not None and stopped(), lambda: False, lambda: truth(test()))

    def step() -> Any:
        body()
        return goes_on()

    unrolling = _Unrolling(0)
    while (condition := goes_on()) is True:
        unrolling.run(body)
    if condition is not False:
        device_while(condition, step)
