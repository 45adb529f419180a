"""The source rewrite: control flow becomes calls that decide, at trace time, who runs it.

    if a < b:              def _nv_then():
        x = 1        ->        nonlocal x
                               x = 1
                           _nv.branch(a < b, _nv_then)

`break`, `continue` and `return` set flags, and the statements after them run `unless` one is set.
`_nv` is the module `nvdsl.lang.dispatch`.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from nvdsl.lang.source import Definition
from nvdsl.lang.state import JUMP_PREFIX

DISPATCH = "_nv"
RESULT = "_nv_result"
_RETURNED = f"{JUMP_PREFIX}_return"
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_LOOPS = (ast.For, ast.While)


def _own_nodes(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """`nodes` and what they hold, short of the insides of nested functions and classes."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        elif not isinstance(node, (*_FUNCTIONS, ast.Name, ast.Constant)):
            pending += ast.iter_child_nodes(node)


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


def _holds(nodes: Sequence[ast.AST], *kinds: type) -> bool:
    return any(isinstance(node, kinds) for node in _own_nodes(nodes))


def _jumps(nodes: Sequence[ast.AST]) -> set[type]:
    """The kinds of jump that can leave `nodes`."""
    found: set[type] = set()
    for node in nodes:
        if isinstance(node, (ast.Return, ast.Break, ast.Continue)):
            found.add(type(node))
        elif isinstance(node, _LOOPS):
            found |= _jumps(node.body) & {ast.Return} | _jumps(node.orelse)
        elif not isinstance(node, (*_FUNCTIONS, ast.expr)):
            found |= _jumps(list(ast.iter_child_nodes(node)))
    return found


def _never_ends(body: Sequence[ast.stmt]) -> bool:
    """Whether control cannot reach the end of `body`."""
    last = body[-1] if body else None
    if isinstance(last, ast.If):
        return _never_ends(last.body) and _never_ends(last.orelse)
    if isinstance(last, _LOOPS) and ast.Break not in _jumps(last.body):
        endless = isinstance(last, ast.While) and getattr(last.test, "value", None) is True
        return endless or _never_ends(last.orelse)
    return isinstance(last, (ast.Return, ast.Raise))


def _name(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def _dispatch(name: str) -> ast.expr:
    return ast.Attribute(_name(DISPATCH), name, ast.Load())


def _call(function: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(_dispatch(function), list(arguments), [])


def _parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def _thunk(body: ast.expr) -> ast.expr:
    return ast.Lambda(_parameters(), body)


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
        return ast.copy_location(_call("named", ast.Constant(name), value), value)
    return value


class _Expressions(ast.NodeTransformer):
    """Rewrites expressions. One with `:=` in an operand that may be skipped stays as it is."""

    def __init__(self, first_parameter: str | None) -> None:
        self.first_parameter = first_parameter

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, (ast.Name, ast.Constant, ast.expr_context)):  # most nodes are these
            return node
        return ast.copy_location(super().visit(node), node)

    def condition(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp) and not _holds(node.values[1:], ast.NamedExpr):
            return self._short_circuit(
                node, [_call("truth", self.condition(v)) for v in node.values]
            )
        return self.visit(node)

    def _short_circuit(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        function = "and_" if isinstance(node.op, ast.And) else "or_"
        rest = values[-1]
        for earlier in values[-2::-1]:
            rest = ast.copy_location(_call(function, earlier, _thunk(rest)), node)
        return rest

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if _holds(node.values[1:], ast.NamedExpr):
            return self.generic_visit(node)
        return self._short_circuit(node, list(map(self.visit, node.values)))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return _call("not_", self.condition(node.operand))
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if _holds([node.body, node.orelse], ast.NamedExpr):
            return self.generic_visit(node)
        sides = (_thunk(self.visit(side)) for side in (node.body, node.orelse))
        return _call("branch", self.condition(node.test), *sides)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        is_plain = len(node.ops) == 1 and not isinstance(node.ops[0], (ast.In, ast.NotIn))
        if is_plain or _holds(node.comparators, ast.NamedExpr):
            return node
        links = [
            ast.Tuple([ast.Constant(type(op).__name__), _thunk(right)], ast.Load())
            for op, right in zip(node.ops, node.comparators, strict=True)
        ]
        return _call("compare", node.left, *links)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if getattr(node.func, "id", None) == "super" and not node.args and self.first_parameter:
            node.args = [_name("__class__"), _name(self.first_parameter)]
        else:
            node.func = ast.copy_location(_call("callee", node.func), node.func)
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        return rewrite(node)


class _Statements:
    """Rewrites the body of one function."""

    def __init__(self, function: ast.FunctionDef) -> None:
        parameters = [*function.args.posonlyargs, *function.args.args]
        self.expressions = _Expressions(parameters[0].arg if parameters else None)
        own = list(_own_nodes(function.body))
        self.globals = {n for node in own if isinstance(node, ast.Global) for n in node.names}
        self.nonlocals = {n for node in own if isinstance(node, ast.Nonlocal) for n in node.names}
        self.locals = _bound_names(own) - self.globals - self.nonlocals
        self.flags: dict[type, str] = {ast.Return: _RETURNED}
        self.numbers = itertools.count()

    def function_body(self, body: list[ast.stmt]) -> list[ast.stmt]:
        if not _never_ends(body):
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
            _assign(RESULT, _dispatch("NOTHING")),
            *statements,
            ast.copy_location(ast.Return(_call("result", _name(RESULT))), body[-1]),
        ]

    @staticmethod
    def _scopes(global_names: set[str], free_names: set[str]) -> list[ast.stmt]:
        declared = ((ast.Global, global_names), (ast.Nonlocal, free_names))
        return [kind(sorted(names)) for kind, names in declared if names]

    def _nested(
        self, role: str, body: list[ast.stmt], *parameters: str
    ) -> tuple[ast.stmt, ast.expr]:
        """A function that runs `body` in the enclosing scope, and its name."""
        bound, name = _bound_names(_own_nodes(body)), f"_nv_do_{role}"
        scopes = self._scopes(bound & self.globals, bound - self.globals)
        statements = [*scopes, *body] or [ast.Pass()]
        rest: dict[str, Any] = {"decorator_list": [], "type_params": []}  # 3.11 ignores the last
        return ast.FunctionDef(name, _parameters(*parameters), statements, **rest), _name(name)

    def _jumped(self, kinds: set[type]) -> ast.expr:
        return _call("any_of", *map(_name, sorted(self.flags[kind] for kind in kinds)))

    def _guarded(self, jumped: ast.expr, body: list[ast.stmt]) -> list[ast.stmt]:
        if not body:
            return []
        function, name = self._nested("rest", self.block(body))
        return [_placed(x, body[0]) for x in (function, ast.Expr(_call("unless", jumped, name)))]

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

    _classdef = _asyncfunctiondef = _unchanged

    def _global(self, node: ast.stmt) -> list[ast.stmt]:
        return [ast.Pass()]

    _nonlocal = _global

    def _functiondef(self, node: ast.FunctionDef) -> list[ast.stmt]:
        node.decorator_list = list(map(self.expressions.visit, node.decorator_list))
        rewrite(node)
        return [node]

    def _assign(self, node: ast.Assign) -> list[ast.stmt]:
        self.expressions.generic_visit(node)
        node.value = _named(node.targets[0], node.value)
        return [node]

    def _annassign(self, node: ast.AnnAssign) -> list[ast.stmt]:
        if node.value is None:
            return [ast.Pass()]
        return self._assign(ast.Assign([node.target], node.value))

    def _assert(self, node: ast.Assert) -> list[ast.stmt]:
        message = self.expressions.visit(node.msg) if node.msg else ast.Constant(None)
        text = ast.Constant(ast.unparse(node.test))
        check = _call("assert_", self.expressions.condition(node.test), _thunk(message), text)
        return [ast.If(_name("__debug__"), [ast.Expr(check)], [])]

    def _return(self, node: ast.Return) -> list[ast.stmt]:
        returned = self.expressions.visit(node.value) if node.value else ast.Constant(None)
        return [_assign(RESULT, returned), _assign(_RETURNED, True)]

    def _break(self, node: ast.stmt) -> list[ast.stmt]:
        return [_assign(self.flags[type(node)], True)]

    _continue = _break

    def _if(self, node: ast.If) -> list[ast.stmt]:
        then, then_name = self._nested("then", self.block(node.body))
        otherwise, otherwise_name = self._nested("else", self.block(node.orelse))
        test = self.expressions.condition(node.test)
        return [then, otherwise, ast.Expr(_call("branch", test, then_name, otherwise_name))]

    def _loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        outer, number, jumps = self.flags, next(self.numbers), _jumps(node.body)
        own = {kind: f"{JUMP_PREFIX}_{kind.__name__}{number}" for kind in (ast.Break, ast.Continue)}
        self.flags = outer | own
        self.locals |= set(own.values())
        body = self.block(node.body)
        if ast.Continue in jumps:
            body.append(_assign(own[ast.Continue], False))
        stops = jumps - {ast.Continue}
        stopped = _thunk(self._jumped(stops)) if stops else ast.Constant(None)
        ended_early = self._jumped(stops)
        self.flags = outer

        statements = [_assign(own[kind], False) for kind in own if kind in jumps]
        if isinstance(node, ast.For):
            body.insert(0, ast.Assign([self.expressions.visit(node.target)], _name("_nv_item")))
            function, name = self._nested("for", body, "_nv_item")
            run = _call("for_", self.expressions.visit(node.iter), name, stopped)
        else:
            test, test_name = self._nested(
                "test", [ast.Return(self.expressions.condition(node.test))]
            )
            function, name = self._nested("while", body)
            statements.append(test)
            run = _call("while_", test_name, name, stopped)
        return [*statements, function, ast.Expr(run), *self._guarded(ended_early, node.orelse)]

    _for = _while = _loop

    def _with(self, node: ast.With) -> list[ast.stmt]:
        first, *others = node.items
        inner = [ast.copy_location(ast.With(others, node.body), node)] if others else node.body
        body = self.block(list(inner))
        if first.optional_vars is not None:
            body.insert(0, ast.Assign([first.optional_vars], _name("_nv_item")))
        function, name = self._nested("with", body, "_nv_item")
        manager = _named(first.optional_vars, self.expressions.visit(first.context_expr))
        return [function, ast.Expr(_call("with_", manager, name))]

    def _try(self, node: ast.Try) -> list[ast.stmt]:
        jumps = _jumps(node.body)
        node.body = self.block(node.body)
        node.orelse = self._guarded(self._jumped(jumps), node.orelse)
        node.finalbody = self.block(node.finalbody)
        for handler in node.handlers:
            handler.body = self.block(handler.body)
        return [node]

    _trystar = _try

    def _match(self, node: ast.Match) -> list[ast.stmt]:
        node.subject = self.expressions.visit(node.subject)
        for case in node.cases:
            case.body = self.block(case.body)
        return [node]


def _placed(new: ast.stmt, old: ast.stmt) -> ast.stmt:
    """Give a made statement the first line of the one that it came from."""
    if not hasattr(new, "lineno"):
        new.lineno = new.end_lineno = old.lineno
        new.col_offset = new.end_col_offset = old.col_offset
    return new


def rewrite(node: Definition) -> Definition:
    """Rewrite a function in place. A generator cannot be split into functions, and stays."""
    body = node.body if isinstance(node.body, list) else [node.body]
    if _holds(body, ast.Yield, ast.YieldFrom):
        return node
    if isinstance(node, ast.Lambda):
        node.body = _Expressions(None).visit(node.body)
    else:
        node.body = _Statements(node).function_body(node.body)
    return node
