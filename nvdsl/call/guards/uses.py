"""What a function's bytecode does with each name that it loads."""

from __future__ import annotations

import dis
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

# A chain of attributes. Anything may be done with the value at its end, unless that is a mark.
Path = tuple[str, ...]
Use = frozenset[Path]

WHOLE: Use = frozenset({()})
WRITTEN = "+"  # the value is only replaced or counted up
IDENTITY = "?"  # the value is only compared with None

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_CELL_LOADS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_COUNT = ["LOAD_CONST", "BINARY_OP"]


class Import(NamedTuple):
    module: str
    level: int
    gives_package: bool  # `import a.b` gives `a`
    use: Use


class Uses(NamedTuple):
    globals: dict[str, Use]
    variables: dict[str, Use]  # parameters, locals and closure values
    attributes: Use  # every chain, whatever it starts from
    imports: list[Import]
    catches: bool  # whether it has an `except` clause
    matches_classes: bool
    compares_identity: bool  # with something other than a literal
    digest: str


def _path_after(steps: Sequence[dis.Instruction], load: int) -> Path:
    end = load + 1
    while steps[end].opname in _ATTRIBUTE_LOADS:
        end += 1
    path = tuple(step.argval for step in steps[load + 1 : end])
    rest = steps[end : end + 6]
    ops = [step.opname for step in rest]
    if ops[0].endswith("_NONE"):
        return (*path, IDENTITY)
    if ops[:4] == ["COPY", "LOAD_ATTR", *_COUNT] and rest[3].argrepr == "+=":
        return (*path, rest[1].argval, WRITTEN)
    counts_item = ops == ["LOAD_CONST", "COPY", "COPY", "BINARY_SUBSCR", *_COUNT]
    counts_itself = (
        not path
        and ops[:3] in ([*_COUNT, "STORE_DEREF"], [*_COUNT, "STORE_GLOBAL"])
        and rest[2].argval == steps[load].argval
    )
    return (*path, WRITTEN) if counts_item or counts_itself else path


def _imported(steps: Sequence[dis.Instruction], at: int, variables: dict[str, Use]) -> Import:
    gives_package = steps[at - 1].argval is None
    paths: set[Path] = set()
    chain: Path = ()
    stores = 1 if gives_package else len(steps[at - 1].argval)
    for step in steps[at + 1 :]:
        if step.opname == "IMPORT_FROM":
            chain += (step.argval,)
        elif step.opname.startswith("STORE_"):
            is_local = step.opname in ("STORE_FAST", "STORE_DEREF")
            use = variables.get(step.argval, frozenset()) if is_local else WHOLE
            paths |= {chain + path for path in use}
            chain, stores = (), stores - 1
            if not stores:
                break
    return Import(steps[at].argval, steps[at - 2].argval, gives_package, frozenset(paths))


def _spelled(constant: object) -> object:
    """Code without its place in a file, and sets in an order that hashing does not decide."""
    if isinstance(constant, CodeType):
        code = constant
        counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
        names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
        return code.co_code, code.co_exceptiontable, counts, names, _spelled(code.co_consts)
    if isinstance(constant, frozenset):
        return sorted(map(ascii, constant))
    return tuple(map(_spelled, constant)) if isinstance(constant, tuple) else constant


def _with_nested(code: CodeType) -> list[CodeType]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [code, *(nested for each in inner for nested in _with_nested(each))]


@lru_cache(maxsize=4096)
def uses_in(code: CodeType) -> Uses:
    """Nested functions count as part of `code`."""
    steps = [
        step
        for each in _with_nested(code)
        for step in dis.get_instructions(each)
        if step.opname != "EXTENDED_ARG"
    ]
    global_uses: dict[str, Use] = defaultdict(frozenset)
    variables: dict[str, Use] = defaultdict(frozenset)
    attributes: set[Path] = set()
    for at, step in enumerate(steps):
        if step.opname in _GLOBAL_LOADS:
            global_uses[step.argval] |= {_path_after(steps, at)}
        elif "LOAD_FAST" in step.opname and isinstance(step.argval, tuple):  # two in one step
            for name in step.argval:
                variables[name] |= WHOLE
        elif step.opname in _CELL_LOADS or step.opname.startswith("LOAD_FAST"):
            variables[step.argval] |= {_path_after(steps, at)}
        elif step.opname in _ATTRIBUTE_LOADS:
            attributes.add((step.argval, *_path_after(steps, at)))
        elif step.opname == "STORE_ATTR":
            attributes.add((step.argval, WRITTEN))
    if not global_uses.keys().isdisjoint(("locals", "vars", "super")):  # they read without a load
        for each in _with_nested(code):
            variables |= dict.fromkeys(
                each.co_varnames + each.co_cellvars + each.co_freevars, WHOLE
            )
    ops = [step.opname for step in steps]
    handlers = (ops[at + 1] for at, op in enumerate(ops) if op == "PUSH_EXC_INFO")
    return Uses(
        dict(global_uses),
        dict(variables),
        frozenset(attributes),
        [_imported(steps, at, variables) for at, op in enumerate(ops) if op == "IMPORT_NAME"],
        catches=any(op != "WITH_EXCEPT_START" for op in handlers),
        matches_classes="MATCH_CLASS" in ops,
        compares_identity=any(b == "IS_OP" and a != "LOAD_CONST" for a, b in pairwise(ops)),
        digest=hashlib.sha256(ascii(_spelled(code)).encode()).hexdigest(),
    )


def by_first_name(use: Iterable[Path]) -> dict[str, Use]:
    groups: dict[str, set[Path]] = {}
    for path in sorted(use):
        if path and path[0] not in (WRITTEN, IDENTITY):
            groups.setdefault(path[0], set()).add(path[1:])
    return {name: frozenset(paths) for name, paths in groups.items()}
