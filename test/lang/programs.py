"""Random programs that mean the same in Python and in a kernel: no number leaves 32 bits."""

import random

NAMES = ("a", "b", "c", "state[0]", "state[1]")
PRELUDE = """
def note(log, value):
    log[0] = (log[0] * 31 + value) % 10007
    return value
"""


class Writer:
    """Writes `program(log, a, b)`. Calls to `note` record what ran, and in what order."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.counters = []
        self.loops = 0
        self.has_helper = False

    def atom(self):
        return self.pick([*NAMES, *self.counters, *(str(self.random.randint(-7, 7)) for _ in "12")])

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
        ]
        return f"({self.pick(forms)})"

    def condition(self, depth=1):
        x, y, z = (self.number(depth) for _ in range(3))
        first, second = (self.pick(["<", "<=", ">", ">=", "==", "!="]) for _ in range(2))
        forms = [f"{x} {first} {y}", f"{x} {first} {y} {second} {z}", f"{x} % 2", f"not {x}"]
        forms += [f"{x} in ({y}, 2, {z})", f"{x} not in range(-5, 9, 2)"]
        if depth:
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
        if self.random.random() < 0.7:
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

    def statement(self, depth, in_loop):
        kinds = [
            "set",
            "set",
            "copy",
            "swap",
            "note",
            *["jump"] * (1 + 2 * in_loop),
            *["if", "loop", "loop"] * (depth > 0),
        ]
        kind = self.pick(kinds + ["call"] * self.has_helper)
        x, y = self.random.sample(NAMES, 2)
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
            "call": [f"{x}, {y} = helper(log, {self.atom()}, {self.atom()})"],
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
        head = [f"def {name}(log, a, b):", "    c, state = 1, [2, note(log, a)]"]
        tail = ["    note(log, c + 3 * state[0] + 5 * state[1])", "    return a, b"]
        return "\n".join([*head, *self.block(depth, False, most), *tail])

    def module(self):
        helper = self.function("helper", 1, 2)
        self.has_helper = True
        return "\n\n".join([PRELUDE, helper, self.function("program", 2, 4)]) + "\n"
