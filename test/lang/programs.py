"""Random programs that mean the same in Python and in a kernel.

No plain integer leaves 32 bits. Each program also has the numbers `t` and `typed[...]` of one
dtype, which Python computes with NumPy's scalars.
"""

import random

import nvdsl as nv

DTYPES = [
    *(nv.i8, nv.i16, nv.i32, nv.i64, nv.u8, nv.u16, nv.u32, nv.u64),
    *(nv.f16, nv.bf16, nv.f32, nv.f64, nv.e4m3, nv.e5m2, nv.bool_),
]
CELLS = 6
NAMES = ("a", "b", "c", "state[0]", "state[1]")
# What makes each object, and the places in it. A program draws a few, so that they meet often.
OBJECTS = [
    ("point = Point(3, [4])", "point.x", "point.rest[0]"),
    ("slotted = Slotted(5)", "slotted.x"),
    ("options = argparse.Namespace(x=6)", "options.x"),
    ("space = types.SimpleNamespace(x=7, state=state)", "space.x", "space.state[1]"),
    ("tally = Tally()", "tally.count"),
    ("doubled = Doubled()", "doubled.x", "doubled.half"),
    ("table = {'k': 1, 'rows': [[2], state]}", "table['k']", "table['rows'][1][0]"),
    ("ordered = collections.OrderedDict(k=2)", "ordered['k']"),
    ("counts = collections.Counter()", "counts['k']", "counts[0]"),
    ("sums = collections.defaultdict(int)", "sums['k']"),
    ("queue = collections.deque([1, 2], 2)", "queue[0]", "queue[-1]"),
    ("alias = state", "alias[0]", "alias[-1]"),
    ("held = (state, [8])", "held[0][1]", "held[1][0]"),
]
PRELUDE = """
import argparse, collections, dataclasses, functools, types


@dataclasses.dataclass
class Point:
    x: int
    rest: list


class Slotted:
    __slots__ = ("x", "late")

    def __init__(self, x):
        self.x = x


class Tally:
    count = 2

    def add(self, value):
        if value % 2:
            self.count = (self.count + value) % 61


class Doubled:
    half = 1

    @property
    def x(self):
        return 2 * self.half

    @x.setter
    def x(self, value):
        self.half = value // 2


def bump(items, value):
    items[0] = (items[0] + value) % 61
    return value


def bumping(items, *values):
    for value in values:
        yield bump(items, value)


def note(log, value):
    log[0] = (log[0] * 31 + value) % 10007
    return value
"""


class Writer:
    """Writes `program(log, cells, typed, a, b)`. `note` records what ran, and in what order.

    `typed[2]` and `typed[3]` are never written: floats are kept between them.
    """

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.dtype = DTYPES[seed % len(DTYPES)]
        self.names = list(NAMES)
        self.counters = []
        self.loops = 0
        self.has_helper = False

    def atom(self):
        constants = (str(self.random.randint(-7, 7)) for _ in "12")
        return self.pick([*self.names, *self.counters, *constants])

    def key(self):
        """One that some paths set and others do not."""
        return repr(self.pick("pq"))

    def element(self):
        return self.pick([f"cells[{self.atom()} % {CELLS}]", "cells[-1]", "view[0]", "view[2]"])

    def typed_atom(self):
        return self.pick(["t", "t", "typed[0]", "typed[1]", f"typed[{self.atom()} % 4]"])

    def typed_number(self):
        x, y, dtype = self.typed_atom(), self.typed_atom(), self.dtype
        forms = [x, f"{x} if {self.condition(0)} else {y}"]
        if dtype is nv.bool_:
            forms += [f"{x} {symbol} {y}" for symbol in ("&", "|", "^", "and", "or")]
        elif dtype.is_integer:
            forms += [f"{x} {symbol} {y}" for symbol in "+-*&|^"]
            forms += [f"~{x}", f"{x} // 3", f"{x} % 7", f"{x} >> 1", f"max({x}, {y})"]
        elif dtype.bits > 8:
            forms += [f"min(max({x} {symbol} {y}, typed[2]), typed[3])" for symbol in "+-*"]
            forms += [f"-{x}", f"abs({x})"]
        return self.pick(forms)

    def typed_condition(self, symbol):
        x, y = self.typed_atom(), self.typed_atom()
        if self.dtype.is_float and self.dtype.bits == 8:
            x, y = f"float({x})", f"float({y})"
        return f"{x} {symbol} {y}"

    def number(self, depth=2):
        if depth == 0 or self.random.random() < 0.2:
            return self.atom()
        x, y = self.number(depth - 1), self.number(depth - 1)
        divisor = self.pick([f"({y} or 3)", "4", "-3", "7", "1", "-1"])
        forms = [
            *(f"{x} {symbol} {y}" for symbol in ("+", "-", "*", "&", "|", "^", "and", "or")),
            *(f"{x} {symbol} {divisor}" for symbol in ("//", "%")),
            *(f"{x} {symbol} ({y} & 3)" for symbol in ("<<", ">>")),
            *(f"{name}({x}, {y})" for name in ("min", "max")),
            *(f"abs({x})", f"-{x}", f"~int({x})", f"note(log, {x})"),
            f"{x} if {self.condition(depth - 1)} else {y}",
            f"int({self.condition(depth - 1)})",
            *(f"int({self.element()})", f"bump(state, {x} % 61)", "len(extra)"),
            *(f"extra.get({self.key()}, {x})", f"getattr(box, 'late', {x})"),
        ]
        return f"({self.pick(forms)})"

    def condition(self, depth=1):
        x, y, z = (self.number(depth) for _ in range(3))
        first, second = (self.pick(["<", "<=", ">", ">=", "==", "!="]) for _ in range(2))
        forms = [f"{x} {first} {y}", f"{x} {first} {y} {second} {z}", f"{x} % 2", f"not {x}"]
        forms += [f"{x} in ({y}, 2, {z})", f"{x} not in range(-5, 9, 2)"]
        forms += [f"{self.key()} in extra", "hasattr(box, 'late')", self.typed_condition(first)]
        forms += [f"({x}, {y}) {first} pair", self.typed_condition(second)]
        if depth:
            forms += [f"any(bump(state, v % 61) > 30 for v in ({x}, {y}, {z}))"]
            p, q = self.condition(depth - 1), self.condition(depth - 1)
            forms += [f"{p} and {q}", f"{p} or {q}", f"all(note(log, v) for v in ({x}, {y}, {z}))"]
        return f"({self.pick(forms)})"

    def range(self):
        def bound():
            return self.pick([str(self.random.randint(-2, 4)), f"{self.pick(NAMES)} % 8 - 2"])

        step = self.pick(["1", "2", "3", "-1", "-2", f"{self.atom()} % 5 - 2 or 1"])
        arguments = self.pick([[bound()], [bound(), bound()], [bound(), bound(), step]])
        call = f"{self.pick(['range', 'device_range'])}({', '.join(arguments)})"
        return f"reversed({call})" if self.random.random() < 0.2 else call

    def loop(self, depth, in_loop):
        self.loops += 1
        counter = f"i{self.loops}"
        if (draw := self.random.random()) < 0.15:
            head = [f"for {counter} in bumping(state, {self.atom()}, {self.atom()}):"]
        elif draw < 0.7:
            head = [f"for {counter} in {self.range()}:"]
        else:
            test = self.pick(["True", self.condition()])
            head = [f"{counter} = 0", f"while {test}:", f"    {counter} += 1"]
            head += [f"    if {counter} > {self.atom()} % 3:", "        break"]
        self.counters.append(counter)
        body = [f"    note(log, {counter})", *self.block(depth - 1, True), "    note(log, 1)"]
        self.counters.pop()
        tail = ["else:", *self.block(depth - 1, in_loop)] if self.random.random() < 0.25 else []
        return head + body + tail

    def attempt(self, depth, in_loop):
        lines = ["try:", *self.block(depth - 1, in_loop)]
        if self.random.random() < 0.4:
            lines = ["try:", "    {}['missing']", "except KeyError:", *lines[1:]]
        return [*lines, "finally:", *self.block(depth - 1, in_loop)]

    def on_objects(self):
        x, key, value = self.pick(self.names), self.key(), f"{self.number(1)} % 61"
        return self.pick(
            [
                [f"extra[{key}] = {value}"],
                [f"{x} = extra.pop({key}, {self.atom()})"],
                [f"{x} = extra.setdefault({key}, {value})"],
                [f"if {key} not in extra:", f"    extra[{key}] = 1", f"extra[{key}] ^= {value}"],
                [f"box.late = {value}"],
                ["if hasattr(box, 'late'):", f"    {x} = box.late", "    del box.late"],
                [f"pair = pair[1], {value}"],
                [f"own = [own[1], {value}]"],
                [f"own[{self.pick('01')}] = {value}"],
                [f"{self.pick(['by_closure', 'by_partial', 'by_method', 'by_default'])}({value})"],
            ]
        )

    def on_views(self):
        value = f"{self.number(1)} % 61"
        return self.pick(
            [
                [f"{self.element()} = {value}"],
                [f"view += {value}", "view %= 61"],
                [f"cells[1:3] ^= {value}"],
                [f"view[1:] = {value}"],
                [f"start = (int(cells[0]) + {self.atom()}) % 4", "view = cells[start : start + 3]"],
            ]
        )

    def on_typed(self):
        return self.pick(
            [
                [f"t = {self.typed_number()}"],
                [f"t = {self.typed_number()}"],
                [f"typed[{self.pick('01')}] = {self.typed_number()}"],
                [f"typed[0] = {self.atom()} % 5"],
                [f"cells[0] = int({self.typed_atom()}{' // 2' * (self.dtype is nv.u64)}) % 61"],
            ]
        )

    def statement(self, depth, in_loop):
        kinds = [
            "set",
            "set",
            "copy",
            "swap",
            "note",
            *["jump"] * (1 + 2 * in_loop),
            *["objects", "objects", "views", "typed", "typed", "typed"],
            *["if", "if", "loop", "loop", "loop", "try"] * (depth > 0),
        ]
        kind = self.pick(kinds + ["call"] * self.has_helper)
        x, y = self.random.sample(self.names, 2)
        if kind in ("objects", "views", "typed"):
            return getattr(self, f"on_{kind}")()
        if kind == "try":
            return self.attempt(depth, in_loop)
        if kind == "loop":
            return self.loop(depth, in_loop)
        if kind == "if":
            lines = [f"if {self.condition()}:", *self.block(depth - 1, in_loop)]
            for head in (f"elif {self.condition()}:", "else:"):
                lines += [head, *self.block(depth - 1, in_loop)] * (self.random.random() < 0.4)
            return lines
        if kind == "jump":
            # Most lanes must get past it, or the rest of the program tests nothing.
            rarely = f"log[0] % {3 if in_loop else 7} == 1"
            return [f"if {rarely}:", f"    {self.jump(in_loop)}"]
        return {
            "set": [f"{x} = {self.number()} % 61 - 30"],
            "copy": [f"{x} = {self.atom()}"],
            "swap": [f"{x}, {y} = {y}, {x}"],
            "note": [f"note(log, {self.number()})"],
            "call": [f"{x}, {y} = helper(log, cells, typed, {self.atom()}, {self.atom()})"],
        }[kind]

    def jump(self, in_loop):
        return self.pick(
            [f"return {self.atom()}, {self.atom()}", *["break", "continue"] * 2 * in_loop]
        )

    def block(self, depth, in_loop, most=2):
        count = self.random.randint((most + 1) // 2, most)
        lines = [line for _ in range(count) for line in self.statement(depth, in_loop)]
        if in_loop and self.random.random() < 0.1:
            lines.append(self.jump(in_loop))
        return [f"    {line}" for line in lines]

    def function(self, name, depth, most):
        objects = self.random.sample(OBJECTS, 3)
        self.names = [*NAMES, *(place for _, *places in objects for place in places)]
        head = [
            "c, state, pair, own = 1, [2, note(log, a)], (3, b), [4, 5]",
            f"extra, box, counter = {{}}, {self.pick(['Slotted(0)', 'Tally()'])}, Tally()",
            "start = int(cells[0]) % 4",
            "view, t = cells[start : start + 3], typed[1]",
            "by_closure = lambda value: bump(state, value)",
            "by_default = lambda value, *, items=state: bump(items, value)",
            "by_partial, by_method = functools.partial(bump, state), counter.add",
            *(making for making, *_ in objects),
        ]
        seen = [*self.names, "pair[0]", "own[0]", "own[1]", "counter.count", "int(view[0])"]
        seen += ["extra.get('p', -1)", "extra.get('q', -1)", "getattr(box, 'late', -1)"]
        tail = ["typed[1] = t", f"for value in ({', '.join(seen)}):", "    note(log, value)"]
        return "\n".join(
            [
                f"def {name}(log, cells, typed, a, b):",
                *(f"    {line}" for line in head),
                *self.block(depth, False, most),
                *(f"    {line}" for line in (*tail, "return a, b")),
            ]
        )

    def module(self):
        helper = self.function("helper", 1, 2)
        self.has_helper = True
        return "\n\n".join([PRELUDE, helper, self.function("program", 2, 5)]) + "\n"
