"""Reading and building the syntax trees that the rewrite works on."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

DISPATCH = "_nv"
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
YIELDS = (ast.Yield, ast.YieldFrom)


def own_nodes(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """`nodes` and what they hold, short of the insides of nested functions and classes."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        elif not isinstance(node, (*FUNCTIONS, ast.Name, ast.Constant)):
            pending += ast.iter_child_nodes(node)


def holds(nodes: Sequence[ast.AST], *kinds: type) -> bool:
    return any(isinstance(node, kinds) for node in own_nodes(nodes))


def load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def dispatched(name: str) -> ast.expr:
    return ast.Attribute(load(DISPATCH), name, ast.Load())


def call(function: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(dispatched(function), list(arguments), [])


def parameters_of(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def thunk(body: ast.expr) -> ast.expr:
    return ast.Lambda(parameters_of(), body)


def tuple_of(*items: ast.expr) -> ast.expr:
    return ast.Tuple(list(items), ast.Load())


def is_call_of(node: ast.expr, *names: str) -> bool:
    """Whether `node` is a call that the rewrite made, of one of `names`."""
    function = node.func if isinstance(node, ast.Call) else None
    is_own = getattr(getattr(function, "value", None), "id", None) == DISPATCH
    return is_own and getattr(function, "attr", None) in names
