"""Binding a library function: its own checks and choices, as tests in straight-line code.

After a real call, the function runs once more, on descriptions whose numbers are `Symbol`s. Each
question that it asks of one becomes a test, so any call that passes them all would take the same
path to the same `jit` call. Whatever else it does to an array ends the attempt.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from nvdsl.call.bindings import Binding, BindingWriter, Launched
from nvdsl.call.interception import Call, handled_by
from nvdsl.call.keys import constant_key, parts_of
from nvdsl.runtime.libraries.adapters import Described, describe, library_of
from nvdsl.runtime.libraries.autograd import leaves
from nvdsl.runtime.libraries.touches import replaced

# For each array, the extents and strides that calls have had, with None for those that varied.
Common = Sequence[Sequence[int | None]]

_ARITHMETIC = dict(
    zip(
        "add sub mul floordiv truediv mod pow lshift rshift and or xor".split(),
        "+ - * // / % ** << >> & | ^".split(),
        strict=True,
    )
)
_COMPARISONS = dict(zip("lt le eq ne gt ge".split(), "< <= == != > >=".split(), strict=True))


class Symbol:
    """A number of the present call, and the source that computes it for another.

    Python cannot read it unseen: whatever needs its value makes the binding require that value.
    From then on it has no source, so it is harmless in a cache.
    """

    def __init__(
        self, writer: BindingWriter, value: Any, source: str, is_early: bool = False
    ) -> None:
        self.writer, self.value, self.source = writer, value, source
        self.is_early = is_early  # it is an extent, or a comparison of extents

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`, which must answer as it would for the number."""
        return type(self.value)

    def pinned(self) -> Any:
        if self.source:
            self._require(f"{self.source} == {self.writer.name(self.value)}")
            self.source = ""
            del self.writer  # which holds the call's arrays
        return self.value

    def derived(self, function: Callable[..., object], form: str, *operands: object) -> Any:
        if not all(isinstance(each, (int, float)) for each in operands):
            return NotImplemented
        value = function(*(x.value if type(x) is Symbol else x for x in operands))
        live = [x for x in operands if type(x) is Symbol and x.source]
        if not live:
            return value
        writer = live[0].writer
        source = form.format(*(source_of(x, writer) for x in operands))
        if type(value) is bool:
            return Symbol(writer, value, source, all(x.is_early for x in live))
        return Symbol(writer, value, writer.let(source))

    def __bool__(self) -> bool:
        if self.source:
            self._require(self.source if self.value else f"not {self.source}")
        return bool(self.value)

    def _require(self, test: str) -> None:
        self.writer.require(self.writer.first if self.is_early else self.writer.body, test)

    def __repr__(self) -> str:
        return "?"  # a message that is made in case of need must not pin its numbers

    def __neg__(self) -> Any:
        return self.derived(operator.neg, "(-{})", self)

    def __abs__(self) -> Any:
        return self.derived(abs, "abs({})", self)

    def bit_length(self) -> Any:
        return self.derived(int.bit_length, "{}.bit_length()", self)


def _define_operators() -> None:
    def binary(name: str, sign: str, order: int) -> Callable[[Symbol, object], object]:
        function = getattr(operator, f"__{name}__")
        return lambda x, y: x.derived(function, f"({{}} {sign} {{}})", *(x, y)[::order])

    def pinning(function: Callable[[Any], object]) -> Callable[[Symbol], object]:
        return lambda x: function(x.pinned())

    for name, sign in (_ARITHMETIC | _COMPARISONS).items():
        setattr(Symbol, f"__{name}__", binary(name, sign, 1))
    for name, sign in _ARITHMETIC.items():
        setattr(Symbol, f"__r{name}__", binary(name, sign, -1))
    for function in (hash, int, float, operator.index):
        setattr(Symbol, f"__{function.__name__}__", pinning(function))  # type: ignore[attr-defined]


_define_operators()


def source_of(value: object, writer: BindingWriter) -> str:
    if type(value) is Symbol:
        return value.source or source_of(value.value, writer)
    return f"({value})" if type(value) is int else writer.name(value)


def _require_constant(symbolic: object, real: object) -> None:
    """Pin the symbols in a keyword, which must come out as it did in the real call."""
    own, others = parts_of(symbolic), parts_of(real)
    if own is not None and others is not None and type(symbolic) is type(real):
        for pair in zip(own.values(), others.values(), strict=True):
            _require_constant(*pair)
        return
    value = symbolic.pinned() if type(symbolic) is Symbol else symbolic
    if constant_key(value) != constant_key(real):
        raise LookupError(f"it gave {symbolic!r} where the real call gave {real!r}")


def specialise(
    writer: BindingWriter, wrapper: Call, common: Common, real: Call, launched: Launched
) -> Binding:
    """Have `writer` do what the call `wrapper` did, which made the one `jit` call `real`."""
    names = [x for x, value in writer.leaves.items() if library_of(value)]
    seen = dict(zip(names, common, strict=True))
    writer.read({x: None not in numbers for x, numbers in seen.items()})
    stand_ins = [_stand_in(writer, *each) for each in seen.items()]
    variables = {id(each): x for each, x in zip(stand_ins, names, strict=True)}
    unused, calls = iter(stand_ins), []
    args = [replaced(each, lambda _: next(unused)) for each in wrapper.args]
    keywords = {
        key: replaced(each, lambda _: next(unused)) for key, each in wrapper.keywords.items()
    }
    with handled_by(lambda *parts: calls.append(Call(*parts))):
        result = wrapper.function(*args, **keywords)
    (call,) = calls
    _require_constant(*((each.function, *each.keywords.items()) for each in (call, real)))
    sources: list[str] = []
    known: dict[int, int | Sequence[int | None]] = {}
    arguments = launched.call.arguments
    for own, argument in zip(leaves(call.args), arguments, strict=True):
        position = sum(each.type is not None for each in arguments[: len(sources)])
        sources.append(x := variables.get(id(own)) or source_of(own, writer))
        if not library_of(argument.given):
            _require_constant(own.value if type(own) is Symbol else own, argument.given)
            if type(own) is int:
                known[position] = own
        elif writer.leaves[x] is argument.given:
            known[position] = seen[x]
        else:
            raise LookupError("it passed another array than in the real call")
    # Lowering again takes milliseconds, which only a changing length repays.
    writer.launch(launched, sources, known if any(None in each for each in common) else None)
    return writer.finish("None" if result is None else variables[id(result)])


def _stand_in(writer: BindingWriter, x: str, common: Sequence[int | None]) -> Described:
    """Only those numbers are symbols that have been seen to vary, and the address."""
    array, read = describe(writer.leaves[x]), writer.arrays[x]
    numbers: list[Any] = [*array.shape, *array.strides]
    rank = len(array.shape)
    for position, known in enumerate(() if read.static else common):
        source = f"{read.shape if position < rank else read.strides}[{position % rank}]"
        if known is None:
            numbers[position] = Symbol(writer, numbers[position], source, position < rank)
        else:
            writer.require(writer.body, f"{source} == {known}")
    address: Any = Symbol(writer, array.address, read.address)
    layout = array._replace(shape=(*numbers[:rank],), strides=(*numbers[rank:],), address=address)
    return Described(layout, type(writer.leaves[x]))
