"""Find the syntax tree that a function was compiled from."""

from __future__ import annotations
import __future__

import ast
import contextlib
import dis
import inspect
import linecache
import pickle
import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar, cast

from nvdsl.core.errors import is_user_file
from nvdsl.lang.syntax.nodes import DISPATCH

T = TypeVar("T")
Definition = ast.FunctionDef | ast.Lambda
# Kernels call these at trace time, and their code never sees a run-time value.
_LIBRARIES = frozenset("mlir numpy ml_dtypes torch cupy jax hypothesis _pytest".split())
# These vary with the code round a function, which a notebook compiles separately.
_INCIDENTAL = frozenset({"EXTENDED_ARG", "JUMP_FORWARD", "NOP", "PUSH_NULL"})


class ParsedSource(NamedTuple):
    node: Definition
    owner: str | None  # the innermost class around it, which mangles its private names


class Unreadable(Exception):
    """A function's source is not to be had. The argument says why."""


def is_users(item: FunctionType | type | ModuleType) -> bool:
    """Whether a function, class or module is written in nvdsl's language, not beneath it."""
    module = item.__name__ if isinstance(item, ModuleType) else item.__module__ or ""
    if module.partition(".")[0] in _LIBRARIES:
        return False
    # Parts of compose/ are written in the language too, though errors name their caller's line.
    if module.startswith("nvdsl.compose.") and hasattr(sys.modules[module], "__rewritten__"):
        return True
    if isinstance(item, FunctionType):
        return is_user_file(item.__code__.co_filename)
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None:
        return module.partition(".")[0] not in sys.stdlib_module_names
    return is_user_file(file)


def is_users_frame(frame: FrameType) -> bool:
    library = str(frame.f_globals.get("__name__")).partition(".")[0]
    return library not in _LIBRARIES and is_user_file(frame.f_code.co_filename)


def _blocks(node: ast.AST) -> Iterator[ast.AST]:
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        yield from getattr(node, field, ())


_parsed = lru_cache(maxsize=64)(ast.parse)


def _imports(text: str) -> list[ast.stmt]:
    """Python calls a function of an imported name with other instructions than a method."""
    found = (node for node in _parsed(text).body if isinstance(node, (ast.Import, ast.ImportFrom)))
    return [node for node in found if getattr(node, "module", None) != "__future__"]


@lru_cache(maxsize=64)
def _definitions(text: str, lambdas: bool) -> dict[int, list[ParsedSource]]:
    """The functions in a file, by their first line. Lambdas take a longer search."""
    found: dict[int, list[ParsedSource]] = {}
    pending: list[tuple[ast.AST, str | None]] = [(_parsed(text), None)]
    for node, owner in pending:
        if isinstance(node, (ast.FunctionDef, ast.Lambda)):
            first = (getattr(node, "decorator_list", None) or [node])[0]
            found.setdefault(first.lineno, []).append(ParsedSource(node, owner))
        for child in ast.iter_child_nodes(node) if lambdas else _blocks(node):
            is_member = isinstance(node, ast.ClassDef) and isinstance(child, ast.stmt)
            pending.append((child, getattr(node, "name", None) if is_member else owner))
    return found


def compile_in_scope(
    source: ParsedSource, original: CodeType, *extra: str, imports: Sequence[ast.stmt] = ()
) -> CodeType:
    """Compile a function where `original`'s free variables, and `extra`, are free too."""
    node, owner = source
    names = (*original.co_freevars, *extra)
    text = f"def scope({', '.join(names)}): pass"
    outermost: Any = ast.parse(f"class {owner}:\n {text}" if owner else text).body[0]
    scope = outermost.body[0] if owner else outermost
    if isinstance(node, ast.FunctionDef):
        is_free = node.name in names or f"_{str(owner).lstrip('_')}{node.name}" in names
        scope.body = (
            [node] if is_free else [ast.copy_location(ast.Global([node.name]), scope), node]
        )
    else:
        scope.body = [ast.copy_location(ast.Expr(node), scope)]
    module = ast.Module([*imports, outermost], [])
    future = original.co_flags & __future__.annotations.compiler_flag
    code = compile(module, original.co_filename, "exec", flags=future, dont_inherit=True)
    for _ in range(3 if owner else 2):
        code = next(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return code


def _fingerprint(code: CodeType) -> Any:
    """What tells two lambdas on one line apart, and what an edit would change."""
    steps = {}
    for step in dis.get_instructions(code):
        name, operand = step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), step.argval
        if isinstance(operand, CodeType):
            operand = _fingerprint(operand)
        elif step.opcode in dis.hasjrel or (isinstance(operand, str) and "<locals>" in operand):
            operand = None
        elif not isinstance(operand, frozenset):
            operand = repr(operand)  # 1, 1.0 and True are equal
        if name not in _INCIDENTAL:
            # Jumps have lost their targets, so only the column tells which block a step is in.
            column = step.positions and step.positions.end_col_offset
            steps[name, operand, step.positions] = name, operand, column  # blocks may be duplicated
    return code.co_varnames, _signature(code), tuple(steps.values())


def _signature(code: CodeType) -> tuple[int, ...]:
    starred = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, starred


def _identical(a: Any, b: Any) -> bool:
    if not isinstance(a, CodeType) or not isinstance(b, CodeType):
        return repr(a) == repr(b)
    parts = (
        "co_code",
        "co_names",
        "co_varnames",
        "co_freevars",
        "co_cellvars",
        "co_exceptiontable",
    )
    same = all(getattr(a, part) == getattr(b, part) for part in parts)
    same = same and _signature(a) == _signature(b)
    return (
        same
        and len(a.co_consts) == len(b.co_consts)
        and all(map(_identical, a.co_consts, b.co_consts))
    )


def _match(a: CodeType, b: CodeType) -> bool:
    return _identical(a, b) or _fingerprint(a) == _fingerprint(b)


def _has_pytest_asserts(code: CodeType) -> bool:
    nested = (c for c in code.co_consts if isinstance(c, CodeType))
    return "@pytest_ar" in code.co_names or any(map(_has_pytest_asserts, nested))


def _as_pytest_compiles(
    source: ParsedSource, text: str, loader: object
) -> tuple[ParsedSource, list[ast.stmt]]:
    """A copy with pytest's rewrite of `assert`, and the imports that this adds."""
    module = ast.Module([cast(ast.stmt, _bare(source.node))], [])
    rewriting = sys.modules["_pytest.assertion.rewrite"]
    rewriting.rewrite_asserts(module, text.encode(), None, getattr(loader, "config", None))
    return ParsedSource(cast(Definition, module.body[-1]), source.owner), module.body[:-1]


def _compiles_to(source: ParsedSource, code: CodeType, text: str, loader: object) -> bool:
    added: list[ast.stmt] = []
    if _has_pytest_asserts(code):
        source, added = _as_pytest_compiles(source, text, loader)
    return _match(compile_in_scope(source, code, imports=[*added, *_imports(text)]), code)


def _bare(node: Definition) -> Definition:
    """A copy without what was evaluated when the function was defined."""
    node = pickle.loads(pickle.dumps(node))  # several times faster than deepcopy
    arguments = node.args
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    if isinstance(node, ast.FunctionDef):
        node.decorator_list, node.returns = [], None
    return node


def _typed_lines(code: CodeType) -> list[str]:
    """Python's newest prompts keep what was typed by code object, and offer no public way to it."""
    return getattr(linecache, "_getlines_from_code", lambda code: [])(code)


def source_of(function: FunctionType) -> ParsedSource:
    """A private copy of the tree that compiles to `function`'s code."""
    code, namespace = function.__code__, function.__globals__
    file = code.co_filename
    for _ in range(2):
        text = "".join(linecache.getlines(file, namespace) or _typed_lines(code))
        if not text:
            raise Unreadable(
                f"nvdsl rewrites `if` and `for` from a function's source, and Python keeps none "
                f"for {file}; put the function in a file or a notebook"
            )
        try:
            candidates = _definitions(text, code.co_name == "<lambda>").get(code.co_firstlineno, [])
        except (SyntaxError, ValueError):
            candidates = []
        for node, owner in candidates:
            if getattr(node, "name", "<lambda>") == code.co_name:
                source = ParsedSource(_bare(node), owner)
                with contextlib.suppress(SyntaxError):  # an edit may have left it uncompilable
                    if _compiles_to(source, code, text, namespace.get("__loader__")):
                        return source
        linecache.checkcache(file)
    raise Unreadable(
        f"the source of `{code.co_name}` in {file} does not match the code that is running; "
        "if the file was edited, import it again"
    )


def _encloses(node: Definition, code: CodeType) -> bool:
    """Whether all of a lambda's instructions come from within `node`."""
    first, last = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
    starts = [(line, column) for line, _, column, end in code.co_positions() if line and end]
    return all(first <= (line, column or 0) <= last for line, column in starts)


def as_written(function: T, seen: dict[int, FunctionType] | None = None) -> T | FunctionType:
    """A function that was defined in traced code, without the rewrite, to run after the trace."""
    if not isinstance(function, FunctionType) or DISPATCH not in function.__code__.co_freevars:
        return function
    seen = {} if seen is None else seen
    if id(function) in seen:
        return seen[id(function)]
    code, is_lambda = function.__code__, function.__code__.co_name == "<lambda>"
    text = "".join(linecache.getlines(code.co_filename, function.__globals__) or _typed_lines(code))
    candidates = _definitions(text, is_lambda).get(code.co_firstlineno, [])
    named = [x for x in candidates if getattr(x.node, "name", "<lambda>") == code.co_name]
    if not (found := [x for x in named if not is_lambda or _encloses(x.node, code)]):
        return function
    node, owner = found[-1]  # the innermost
    plain = compile_in_scope(ParsedSource(_bare(node), owner), code).replace(
        co_qualname=code.co_qualname
    )
    cells = {name: CellType() for name in plain.co_freevars}
    copy = FunctionType(
        plain, function.__globals__, None, function.__defaults__, (*cells.values(),)
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    seen[id(function)] = copy
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if name in cells:
            with contextlib.suppress(ValueError):  # it has no value yet
                cells[name].cell_contents = as_written(cell.cell_contents, seen)
    return copy
