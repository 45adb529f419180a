"""The rewrite of expressions and patterns. `rewrite` has that of statements."""

from __future__ import annotations

import ast
from typing import Any

from nvdsl.lang.syntax.nodes import YIELDS, call, holds, load, parameters_of, thunk, tuple_of

OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.MatMult: "matmul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.USub: "neg",
    ast.UAdd: "pos",
    ast.Invert: "invert",
}
_FOLDS = frozenset("sum any all min max len next".split())


class Expressions(ast.NodeTransformer):
    """Rewrites the expressions of one function.

    An operand that may be skipped becomes a lambda. One that would mean something else there,
    since it yields or is a lambda's own `:=`, leaves its expression as it is.
    """

    def __init__(self, function: ast.FunctionDef | ast.Lambda) -> None:
        parameters = [*function.args.posonlyargs, *function.args.args]
        self.first_parameter = parameters[0].arg if parameters else None
        self.declares_names = isinstance(function, ast.FunctionDef)
        self.immovable = YIELDS if self.declares_names else (*YIELDS, ast.NamedExpr)

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, (ast.Name, ast.Constant, ast.expr_context)):  # most nodes are these
            return node
        return ast.copy_location(super().visit(node), node)

    def _can_defer(self, *nodes: ast.AST) -> bool:
        return not holds(nodes, *self.immovable)

    def condition(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp) and self._can_defer(*node.values[1:]):
            truths = [call("truth", self.condition(value)) for value in node.values]
            return self._short_circuit(node, truths)
        return self.visit(node)

    def _short_circuit(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        function = "and_" if isinstance(node.op, ast.And) else "or_"
        rest = values[-1]
        for earlier in values[-2::-1]:
            rest = ast.copy_location(call(function, earlier, thunk(rest)), node)
        return rest

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if not self._can_defer(*node.values[1:]):
            return self.generic_visit(node)
        return self._short_circuit(node, list(map(self.visit, node.values)))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return call("not_", self.condition(node.operand))
        if isinstance(node.operand, ast.Constant):
            return node
        return call("unary", ast.Constant(OPERATORS[type(node.op)]), self.visit(node.operand))

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        name = ast.Constant(OPERATORS[type(node.op)])
        return call("binary", name, self.visit(node.left), self.visit(node.right))

    def visit_Attribute(self, node: ast.Attribute | ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            node.value = call("settable", node.value, ast.Constant(node.attr))
        node.value = ast.copy_location(call("holder", node.value), node.value)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        return self.visit_Attribute(node)

    def whole(self, node: ast.expr) -> ast.expr:
        """An expression whose value Python itself goes through."""
        return ast.copy_location(call("whole", self.visit(node)), node)

    def items_of(self, node: ast.expr) -> ast.expr:
        return ast.copy_location(call("items_of", self.visit(node)), node)

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        node.target, node.iter = self.visit(node.target), self.items_of(node.iter)
        node.ifs = [call("truth", self.condition(test)) for test in node.ifs]
        return node

    def visit_Starred(self, node: ast.Starred) -> ast.AST:
        is_read = isinstance(node.ctx, ast.Load)
        node.value = self.items_of(node.value) if is_read else self.visit(node.value)
        return node

    def visit_YieldFrom(self, node: ast.YieldFrom) -> ast.AST:
        return ast.YieldFrom(self.whole(node.value))

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        node.value = self.visit(node.value) if node.arg else self.whole(node.value)
        return node

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        pairs = zip(node.keys, node.values, strict=True)
        values = [self.visit(value) if key else self.whole(value) for key, value in pairs]
        return ast.Dict([key and self.visit(key) for key in node.keys], values)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.AST:
        if not self.declares_names:
            return self.generic_visit(node)
        return call("store", thunk(load(node.target.id)), self.visit(node.value))

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not self._can_defer(node.body, node.orelse):
            return self.generic_visit(node)
        sides = (thunk(self.visit(side)) for side in (node.body, node.orelse))
        return call("branch", self.condition(node.test), *sides)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        can_defer = self._can_defer(*node.comparators[1:])
        self.generic_visit(node)
        names = [ast.Constant(type(op).__name__) for op in node.ops]
        first, *others = node.comparators
        with_none = not others and isinstance(first, ast.Constant) and first.value is None
        if not can_defer or (with_none and isinstance(node.ops[0], (ast.Is, ast.IsNot))):
            return node
        links = map(tuple_of, names[1:], map(thunk, others))
        return call("compare", node.left, names[0], first, *links)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = getattr(node.func, "id", None)
        if name in _FOLDS and node.args and (folded := self._fold(node)):
            return folded
        self.generic_visit(node)
        for text in node.args if name == "print" else ():
            for field in text.values if isinstance(text, ast.JoinedStr) else ():
                if isinstance(field, ast.FormattedValue) and field.format_spec is None:
                    field.value = call("shown", field.value)
        if name == "super" and not node.args and self.first_parameter:
            node.args = [load("__class__"), load(self.first_parameter)]
        else:
            node.func = ast.copy_location(call("callee", node.func), node.func)
        return node

    def _fold(self, node: ast.Call) -> ast.expr | None:
        """`sum(x for x in xs if c)` becomes a fold over `xs` of the pairs `(c, lambda: x)`."""
        source = node.args[0]
        if not isinstance(source, (ast.GeneratorExp, ast.ListComp)) or not self._can_defer(source):
            return None
        first, last = source.generators[0], source.generators[-1]
        filters, last.ifs = last.ifs or [ast.Constant(True)], []
        test = ast.copy_location(ast.BoolOp(ast.And(), filters), source)
        iterable, first.iter = self.whole(first.iter), load("_nv_items")
        pair = tuple_of(self.condition(test), thunk(self.visit(source.elt)))
        clauses = list(map(self.visit, source.generators))
        pairs = ast.copy_location(ast.GeneratorExp(pair, clauses), source)
        is_list = ast.Constant(isinstance(source, ast.ListComp))
        maker = ast.Lambda(parameters_of("_nv_items"), pairs)
        folding = call("fold", node.func, iterable, maker, is_list)
        rest = list(map(self.visit, node.args[1:]))
        return ast.Call(folding, rest, list(map(self.visit, node.keywords)))

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        node.args = self.visit(node.args)
        node.body = Expressions(node).visit(node.body)
        return node

    def pattern(self, node: ast.pattern | None, names: list[str]) -> ast.expr:
        """What builds a pattern's matcher. It captures by position in `names`, which grows."""

        def matcher(kind: str, *arguments: ast.expr) -> ast.expr:
            return call("pattern", ast.Constant(kind), *arguments)

        def each(patterns: list[ast.pattern]) -> ast.expr:
            return tuple_of(*(self.pattern(part, names) for part in patterns))

        def position(name: str | None) -> ast.expr:
            if name is not None and name not in names:
                names.append(name)
            return ast.Constant(None if name is None else names.index(name))

        match node:
            case ast.MatchValue(value):
                return matcher("value", self.visit(value))
            case ast.MatchSingleton(value):
                return matcher("singleton", ast.Constant(value))
            case ast.MatchSequence(parts):
                stars = (i for i, part in enumerate(parts) if isinstance(part, ast.MatchStar))
                return matcher("sequence", each(parts), ast.Constant(next(stars, None)))
            case ast.MatchMapping(keys, parts, rest):
                return matcher("mapping", tuple_of(*keys), each(parts), position(rest))
            case ast.MatchClass(cls, positional, attributes, keywords):
                named = tuple_of(*map(ast.Constant, attributes))
                return matcher("class", cls, each(positional + keywords), named)
            case ast.MatchOr(parts):
                return matcher("or", each(parts))
            case ast.MatchStar(name):
                return matcher("as", self.pattern(None, names), position(name))
            case ast.MatchAs(inner, name):
                return matcher("as", self.pattern(inner, names), position(name))
        return matcher("any")
