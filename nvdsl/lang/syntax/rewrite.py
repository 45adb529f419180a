"""The source rewrite: control flow becomes calls that decide, at trace time, who runs it.

    if a < b:              def _nv_then():
        x = 1        ->        nonlocal x
                               x = 1
                           _nv.branch(a < b, _nv_then)

`break`, `continue` and `return` set flags, and the statements after them run `unless` one is set.
`_nv` is the module `lang.flow.dispatch`. Names that start with `_nv_do` stay in their own block.
"""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from nvdsl.lang.flow.state import JUMP_PREFIX
from nvdsl.lang.syntax.expressions import OPERATORS, Expressions
from nvdsl.lang.syntax.nodes import (
    FUNCTIONS,
    YIELDS,
    call,
    dispatched,
    holds,
    is_call_of,
    load,
    own_nodes,
    parameters_of,
    thunk,
    tuple_of,
)
from nvdsl.lang.syntax.source import Definition

RESULT = "_nv_result"
_RETURNED = f"{JUMP_PREFIX}_return"
_LOOPS = (ast.For, ast.While)
_TRIES = (ast.Try, ast.TryStar)


def _bound_names(own: Iterable[ast.AST]) -> set[str]:
    names = set()
    for node in own:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(name := getattr(node, "name", None) or getattr(node, "rest", None), str):
            names.add(name)
    return {name for name in names if not name.startswith("_nv_do")}


def _only_updated(function: ast.FunctionDef, own: Iterable[ast.AST]) -> set[str]:
    """Parameters and loop variables that are never read, so `+=` must mean a change in place."""
    given = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    given |= _bound_names(own_nodes([node.target for node in own if isinstance(node, ast.For)]))
    names = (node for node in ast.walk(function) if isinstance(node, ast.Name))
    return given - {node.id for node in names if isinstance(node.ctx, ast.Load)}


def _jumps(nodes: Sequence[ast.AST]) -> set[type]:
    """The kinds of jump that can leave `nodes`."""
    found: set[type] = set()
    for node in nodes:
        if isinstance(node, (ast.Return, ast.Break, ast.Continue)):
            found.add(type(node))
        elif isinstance(node, _LOOPS):
            found |= _jumps(node.body) & {ast.Return} | _jumps(node.orelse)
        elif not isinstance(node, (*FUNCTIONS, ast.expr)):
            found |= _jumps(list(ast.iter_child_nodes(node)))
    return found


def _never_ends(body: Sequence[ast.stmt], last_withs: list[ast.With]) -> bool:
    """Whether control cannot reach the end of `body`, unless one of `last_withs` is cut short."""
    last = body[-1] if body else None

    def none_ends(*blocks: Sequence[ast.stmt]) -> bool:
        return all(_never_ends(block, last_withs) for block in blocks)

    if isinstance(last, ast.If):
        return none_ends(last.body, last.orelse)
    if isinstance(last, _LOOPS) and ast.Break not in _jumps(last.body):
        endless = isinstance(last, ast.While) and getattr(last.test, "value", None) is True
        return endless or none_ends(last.orelse)
    if isinstance(last, _TRIES):
        handlers = (handler.body for handler in last.handlers)
        return none_ends(last.body + last.orelse, *handlers) or none_ends(last.finalbody)
    if isinstance(last, ast.With):
        last_withs.append(last)
        return none_ends(last.body)
    if isinstance(last, ast.Match):
        return _takes_all(last.cases[-1]) and none_ends(*(case.body for case in last.cases))
    return isinstance(last, (ast.Return, ast.Raise))


def _takes_all(case: ast.match_case) -> bool:
    return isinstance(case.pattern, ast.MatchAs) and not case.pattern.pattern and not case.guard


def _delete(*names: str) -> ast.stmt:
    return ast.Delete([ast.Name(name, ast.Del()) for name in names])


def _assign(name: str, value: ast.expr | bool) -> ast.stmt:
    given = ast.Constant(value) if isinstance(value, bool) else value
    return ast.Assign([ast.Name(name, ast.Store())], given)


def _target_name(target: ast.expr | None) -> str | None:
    return getattr(target, "id", None) or getattr(target, "attr", None)


def _named(target: ast.expr | None, value: ast.expr) -> ast.expr:
    """Let buffers, barriers and roles learn the name that they are given."""
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        if len(target.elts) == len(value.elts):
            value.elts = list(map(_named, target.elts, value.elts))
    elif (name := _target_name(target)) and isinstance(value, ast.Call):
        if not is_call_of(value, "binary", "unary", "compare"):
            return ast.copy_location(call("named", ast.Constant(name), value), value)
    return value


class _ClassBody(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, (*FUNCTIONS, ast.GeneratorExp)):
            return node
        self.generic_visit(node)
        if isinstance(node, ast.Compare) and len(node.ops) == 1:
            name = ast.Constant(type(node.ops[0]).__name__)
            return ast.copy_location(call("compare", node.left, name, *node.comparators), node)
        return node


class _Statements:
    """Rewrites the body of one function."""

    def __init__(self, function: ast.FunctionDef) -> None:
        self.expressions = Expressions(function)
        own = list(own_nodes(function.body))
        self.globals = {n for node in own if isinstance(node, ast.Global) for n in node.names}
        self.nonlocals = {n for node in own if isinstance(node, ast.Nonlocal) for n in node.names}
        self.locals = _bound_names(own) - self.globals - self.nonlocals
        updates = any(isinstance(node, ast.AugAssign) for node in own)
        self.only_updated = _only_updated(function, own) if updates else set()
        self.only_updated -= self.globals | self.nonlocals
        self.flags: dict[type, str] = {ast.Return: _RETURNED}
        self.numbers = itertools.count()
        self.is_generator = any(isinstance(node, YIELDS) for node in own)
        self.last_withs: list[ast.With] = []

    def function_body(self, body: list[ast.stmt]) -> list[ast.stmt]:
        if self.is_generator:
            statements = self._between_yields(body)
        else:
            if not _never_ends(body, self.last_withs):
                self.last_withs.clear()
                body = [*body, ast.copy_location(ast.Return(None), body[-1])]
            statements = self.block(body)
        # A bare annotation makes a name local without binding it, so `nonlocal` can find it.
        declarations: list[ast.stmt] = [
            ast.AnnAssign(ast.Name(name, ast.Store()), ast.Constant(None), None, 1)
            for name in sorted(self.locals)
        ]
        return [
            *self._scopes(self.globals, self.nonlocals),
            *declarations,
            _assign(_RETURNED, False),
            _assign(RESULT, dispatched("NOTHING")),
            *statements,
            ast.copy_location(ast.Return(call("result", load(RESULT))), body[-1]),
        ]

    def _between_yields(self, body: list[ast.stmt]) -> list[ast.stmt]:
        """A statement that yields or jumps cannot move into a function, so Python runs it."""
        rewritten = []
        for statement in body:
            if not holds([statement], *YIELDS) and not _jumps([statement]):
                rewritten += self.block([statement])
            elif isinstance(statement, ast.AnnAssign):
                rewritten += [_placed(new, statement) for new in self._annassign(statement)]
            else:
                rewritten.append(self._in_place(statement))
        return rewritten

    def _in_place(self, node: Any) -> Any:
        for field, part in ast.iter_fields(node):
            if field in ("body", "orelse", "finalbody"):
                part = self._between_yields(part)
            elif field in ("handlers", "cases", "items"):
                part = list(map(self._in_place, part))
            elif isinstance(part, ast.expr):
                part = self.expressions.visit(part)
            setattr(node, field, part)
        return node

    @staticmethod
    def _scopes(global_names: set[str], free_names: set[str]) -> list[ast.stmt]:
        declared = ((ast.Global, global_names), (ast.Nonlocal, free_names))
        return [kind(sorted(names)) for kind, names in declared if names]

    def _nested(
        self, role: str, body: list[ast.stmt], *parameters: str
    ) -> tuple[ast.stmt, ast.expr]:
        """A function that runs `body` in the enclosing scope, and its name."""
        bound, name = _bound_names(own_nodes(body)), f"_nv_do_{role}"
        scopes = self._scopes(bound & self.globals, bound - self.globals)
        statements = [*scopes, *body] or [ast.Pass()]
        rest: dict[str, Any] = {"decorator_list": [], "type_params": []}  # 3.11 ignores the last
        return ast.FunctionDef(name, parameters_of(*parameters), statements, **rest), load(name)

    def _jumped(self, kinds: set[type]) -> ast.expr:
        return call("any_of", *map(load, sorted(self.flags[kind] for kind in kinds)))

    def _guarded(self, jumped: ast.expr, body: list[ast.stmt]) -> list[ast.stmt]:
        if not body:
            return []
        function, name = self._nested("rest", self.block(body))
        return [_placed(x, body[0]) for x in (function, ast.Expr(call("unless", jumped, name)))]

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        rewritten = []
        for i, statement in enumerate(body):
            jumps = _jumps([statement])
            method = getattr(self, f"_{type(statement).__name__.lower()}", self._simple)
            rewritten += [_placed(new, statement) for new in method(statement)]
            if jumps:
                return rewritten + self._guarded(self._jumped(jumps), body[i + 1 :])
        return rewritten

    def _simple(self, node: ast.stmt) -> list[ast.stmt]:
        return [self.expressions.visit(node)]

    def _unchanged(self, node: ast.stmt) -> list[ast.stmt]:
        return [node]

    _asyncfunctiondef = _unchanged

    def _classdef(self, node: ast.ClassDef) -> list[ast.stmt]:
        """A lambda cannot see a class's names, so only plain comparisons are rewritten there."""
        _ClassBody().generic_visit(node)
        return [node]

    def _global(self, node: ast.stmt) -> list[ast.stmt]:
        return [ast.Pass()]

    _nonlocal = _global

    def _functiondef(self, node: ast.FunctionDef) -> list[ast.stmt]:
        node.decorator_list = list(map(self.expressions.visit, node.decorator_list))
        node.args.defaults = list(map(self.expressions.visit, node.args.defaults))
        rewrite(node)
        return [node]

    def _assign(self, node: ast.Assign) -> list[ast.stmt]:
        self.expressions.generic_visit(node)
        node.value = _named(node.targets[0], node.value)
        unpacks = any(isinstance(target, (ast.Tuple, ast.List)) for target in node.targets)
        if unpacks and not isinstance(node.value, ast.Tuple):
            # Several targets all get the one value, so it cannot give way to an iterator.
            wrapper = "items_of" if len(node.targets) == 1 else "whole"
            node.value = ast.copy_location(call(wrapper, node.value), node.value)
        return [node]

    def _augassign(self, node: ast.AugAssign) -> list[ast.stmt]:
        target = self.expressions.visit(node.target)
        parts = {}  # each is evaluated once
        for field in ("value", "slice"):
            if hasattr(target, field):
                parts[f"_nv_do_{field}"] = getattr(target, field)
                setattr(target, field, load(f"_nv_do_{field}"))
        before = copy.copy(target)
        before.ctx = ast.Load()
        if isinstance(target, ast.Name) and target.id in self.only_updated:
            before = call("mutable", before)
        name = ast.Constant("i" + OPERATORS[type(node.op)])
        after = call("binary", name, before, self.expressions.visit(node.value))
        statements = [*map(_assign, parts, parts.values()), ast.Assign([target], after)]
        return [*statements, _delete(*parts)] if parts else statements

    def _annassign(self, node: ast.AnnAssign) -> list[ast.stmt]:
        if node.value is None:
            return [ast.Pass()]
        return self._assign(ast.Assign([node.target], node.value))

    def _assert(self, node: ast.Assert) -> list[ast.stmt]:
        message = self.expressions.visit(node.msg) if node.msg else ast.Constant(None)
        text = ast.Constant(ast.unparse(node.test))
        check = call("assert_", self.expressions.condition(node.test), thunk(message), text)
        return [ast.If(load("__debug__"), [ast.Expr(check)], [])]

    def _return(self, node: ast.Return) -> list[ast.stmt]:
        returned = self.expressions.visit(node.value) if node.value else ast.Constant(None)
        return [_assign(RESULT, returned), _assign(_RETURNED, True)]

    def _break(self, node: ast.stmt) -> list[ast.stmt]:
        return [_assign(self.flags[type(node)], True)]

    _continue = _break

    def _if(self, node: ast.If) -> list[ast.stmt]:
        both = node.test
        if isinstance(both, ast.BoolOp) and isinstance(both.op, ast.And) and not node.orelse:
            if holds(both.values[1:], ast.NamedExpr):  # nested, the body sees what `:=` sets
                node.test, *others = both.values
                for other in reversed(others):
                    node.body = [ast.copy_location(ast.If(other, node.body, []), node)]
        then, then_name = self._nested("then", self.block(node.body))
        otherwise, otherwise_name = self._nested("else", self.block(node.orelse))
        test = self.expressions.condition(node.test)
        return [then, otherwise, ast.Expr(call("branch", test, then_name, otherwise_name))]

    def _loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        outer, number, jumps = self.flags, next(self.numbers), _jumps(node.body)
        own = {kind: f"{JUMP_PREFIX}_{kind.__name__}{number}" for kind in (ast.Break, ast.Continue)}
        self.flags = outer | own
        self.locals |= set(own.values())
        body = self.block(node.body)
        if ast.Continue in jumps:
            body.append(_assign(own[ast.Continue], False))
        stops = jumps - {ast.Continue}
        stopped = thunk(self._jumped(stops)) if stops else ast.Constant(None)
        ended_early = self._jumped(stops)
        self.flags = outer

        statements = [_assign(own[kind], False) for kind in own if kind in jumps]
        if isinstance(node, ast.For):
            body.insert(0, ast.Assign([self.expressions.visit(node.target)], load("_nv_item")))
            function, name = self._nested("for", body, "_nv_item")
            run = call("for_", self.expressions.visit(node.iter), name, stopped)
        else:
            test, test_name = self._nested(
                "test", [ast.Return(self.expressions.condition(node.test))]
            )
            function, name = self._nested("while", body)
            statements.append(test)
            run = call("while_", test_name, name, stopped)
        return [*statements, function, ast.Expr(run), *self._guarded(ended_early, node.orelse)]

    _for = _while = _loop

    def _cancelled(self, jumps: set[type]) -> dict[str, ast.expr]:
        """What the variables that record `jumps` hold while none is under way."""
        idle: dict[str, ast.expr] = dict.fromkeys(
            sorted(self.flags[kind] for kind in jumps), ast.Constant(False)
        )
        return idle | ({RESULT: dispatched("NOTHING")} if ast.Return in jumps else {})

    def _with(self, node: ast.With) -> list[ast.stmt]:
        first, *others = node.items
        jumps, is_last = _jumps(node.body), node in self.last_withs
        if others:
            node.body = [inner := ast.copy_location(ast.With(others, node.body), node)]
            self.last_withs += [inner] * is_last
        body = self.block(node.body)
        if first.optional_vars is not None:
            target = self.expressions.visit(first.optional_vars)
            body.insert(0, ast.Assign([target], load("_nv_item")))
        function, name = self._nested("with", body, "_nv_item")
        manager = _named(first.optional_vars, self.expressions.visit(first.context_expr))
        cut_short = call("with_", manager, name)
        run: ast.stmt = ast.Expr(cut_short)
        if is_last:
            ending: list[ast.stmt] = [ast.copy_location(ast.Return(None), node)]
            run = ast.If(cut_short, self._guarded(self._jumped(jumps), ending), [])
        if idle := self._cancelled(jumps):  # an `__exit__` that raises cancels the jump
            cancel = [*map(_assign, idle, idle.values()), ast.Raise()]
            run = ast.Try([run], [ast.ExceptHandler(None, None, cancel)], [], [])
        return [function, run]

    def _try(self, node: ast.Try) -> list[ast.stmt]:
        final, node.finalbody = node.finalbody, []
        pending, overriding = _jumps([node]), _jumps(final)
        statements = self._try_except(node) if node.handlers else self.block(node.body)
        if not final:
            return statements
        # The jump or exception under way is set aside, and goes on unless `finally` jumps.
        number, idle = next(self.numbers), self._cancelled(pending)
        aside = {name: f"_nv_aside{number}{name}" for name in idle}
        cleanup = [_assign(aside[name], load(name)) for name in idle]
        cleanup += [*map(_assign, idle, idle.values()), *self.block(final)]
        resume = [_assign(name, load(aside[name])) for name in idle]
        self.locals |= set(aside.values())
        if not overriding:
            cleanup += [*resume, _delete(*aside.values())] if aside else []
            return [ast.Try(statements, [], [], cleanup)]
        error = f"_nv_aside{number}"
        self.locals.add(error)
        keep = ast.ExceptHandler(None, None, [_assign(error, call("exception"))])
        function, name = self._nested("resume", [*resume, ast.Expr(call("reraise", load(error)))])
        return [
            _assign(error, ast.Constant(None)),
            ast.Try([_catching([ast.Constant(None)], statements)], [keep], [], []),
            *cleanup,
            function,
            ast.Expr(call("unless", self._jumped(overriding), name)),
            _delete(error, *aside.values()),
        ]

    _trystar = _try

    def _try_except(self, node: ast.Try) -> list[ast.stmt]:
        jumps = _jumps(node.body)
        kinds = [handler.type or load("BaseException") for handler in node.handlers]
        node.body = [_placed(_catching(kinds, self.block(node.body)), node)]
        node.orelse = self._guarded(self._jumped(jumps), node.orelse)
        for handler, kind in zip(node.handlers, kinds, strict=True):
            check = ast.Expr(call("check_caught", call("exception"), kind))
            handler.body = [check, *self.block(handler.body)]
        return [node]

    def _match(self, node: ast.Match) -> list[ast.stmt]:
        """A chain of `if`. A case's names are set before its guard is tested, as in Python."""
        subject = f"_nv_subject{next(self.numbers)}"
        self.locals.add(subject)
        rest: list[ast.stmt] = []
        for case in reversed(node.cases):
            names: list[str] = []
            pattern = self.expressions.pattern(case.pattern, names)
            variables = (thunk(load(name)) for name in names)
            test = call("matches", load(subject), pattern, *variables)
            if case.guard is not None:
                guard = call("truth", self.expressions.condition(case.guard))
                test = call("and_", test, thunk(guard))
            then, then_name = self._nested("then", self.block(case.body))
            otherwise, otherwise_name = self._nested("else", rest)
            run = ast.Expr(call("branch", test, then_name, otherwise_name))
            rest = [_placed(new, case.pattern) for new in (then, otherwise, run)]
        return [_assign(subject, self.expressions.whole(node.subject)), *rest, _delete(subject)]


def _catching(kinds: list[ast.expr], body: list[ast.stmt]) -> ast.stmt:
    return ast.With([ast.withitem(call("catching", thunk(tuple_of(*kinds))))], body)


def _placed(new: ast.stmt, old: ast.stmt | ast.pattern) -> ast.stmt:
    """Give a made statement the first line of the one that it came from."""
    if not hasattr(new, "lineno"):
        new.lineno = new.end_lineno = old.lineno
        new.col_offset = new.end_col_offset = old.col_offset
    return new


def rewrite(node: Definition) -> Definition:
    """Rewrite a function in place."""
    if isinstance(node, ast.Lambda):
        node.body = Expressions(node).visit(node.body)
    else:
        node.body = _Statements(node).function_body(node.body)
    return node
