"""Rewrites a function so that its local variables can hold deferred values.

Each call, operator or attribute that may meet one becomes a numbered *site*:

    img = f(img, 2)    becomes    img = sites[3].call(f, img, 2)()
    self.last = img    becomes    self.last = real(img)

A site returns what to call, so that the call itself is still made from the user's line. Whatever
has no rule here gets real objects, and is otherwise compiled as it was written.
"""

import ast
import copy
import functools
import inspect
import types
from dataclasses import dataclass
from typing import Any

from stoker.usercode.bytecode import names_in
from stoker.usercode.source import Definition, SourceCode, compile_in_place_of

SITES = "__stoker__"  # the free variable through which a copy reaches its sites

_OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv",
    ast.Mod: "mod", ast.Pow: "pow", ast.MatMult: "matmul", ast.BitAnd: "and_", ast.BitOr: "or_",
    ast.USub: "neg", ast.Invert: "invert", ast.Eq: "eq", ast.NotEq: "ne",
    ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
}  # fmt: skip
# Code that names one of these may look at its own frame, as `frame.query("a == @x")` does.
_INTROSPECTION = {
    *("locals", "vars", "dir", "eval", "exec", "query", "evaluate"),
    *("_getframe", "currentframe", "f_locals", "breakpoint", "set_trace", "embed"),
}
_RUNS_LATER = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.GeneratorExp)
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass(frozen=True)
class Rewritten:
    """The `code` of a copy, and the line of each site by its number."""

    code: types.CodeType
    lines: dict[int, int]


@functools.lru_cache(512)
def rewrite(source: SourceCode, only: frozenset[int] | None = None) -> Rewritten | None:
    """Return a function's copy, with `only` some sites or all, or None if it must run as it is."""
    code = source.code
    if code.co_flags & _SUSPENDS or not _INTROSPECTION.isdisjoint(names_in(code)):
        return None
    if any(isinstance(node, ast.ClassDef) for node in ast.walk(source.definition)):
        return None  # the class would get another qualified name
    try:
        rewriter = _Rewriter(source.definition, only)
        compiled = compile_in_place_of(source, rewriter.definition(), SITES)
    except (
        RecursionError,
        SyntaxError,
        SystemError,
        ValueError,
    ):  # SystemError if another thread parses too
        return None
    if {*compiled.co_freevars, SITES} != {*code.co_freevars, SITES}:
        return None
    return Rewritten(compiled, rewriter.lines)


class _Rewriter:
    """Builds a new tree. `_lazy` gives expressions that may be deferred, and `_eager` real ones."""

    def __init__(self, original: Definition, only: frozenset[int] | None) -> None:
        self._original, self._only = original, only
        self._numbers = {node: number for number, node in enumerate(ast.walk(original))}
        self._shared = _shared_names(original)
        self._holders: set[str] = set()  # the variables that may be deferred
        self._deferring: set[ast.AST] = set()  # new expressions that may be
        self.lines: dict[int, int] = {}

    def definition(self) -> Definition:
        new: Any = copy.copy(self._original)
        old = new.args
        named = [*old.posonlyargs, *old.args, *old.kwonlyargs]
        self._holders = {each.arg for each in named} - self._shared
        entry: list[Any] = [self._made_real(x.arg) for x in named if x.arg in self._shared]
        for starred in filter(None, (old.vararg, old.kwarg)):
            packed = ast.NamedExpr(_stored(starred.arg), _helper("held", _loaded(starred.arg)))
            entry.append(packed)
            if starred.arg in self._shared:
                entry.append(self._made_real(starred.arg))
            else:
                self._holders.add(starred.arg)
        # The copy takes its defaults from the function, and nothing here is ever evaluated.
        new.args = ast.arguments(
            [ast.arg(each.arg) for each in old.posonlyargs],
            [ast.arg(each.arg) for each in old.args],
            old.vararg and ast.arg(old.vararg.arg),
            [ast.arg(each.arg) for each in old.kwonlyargs],
            [None] * len(old.kwonlyargs),
            old.kwarg and ast.arg(old.kwarg.arg),
            [],
        )
        new.decorator_list, new.returns, new.type_params = [], None, []
        written, known = new.body, -1
        while known < len(self._holders):  # an assignment can make a holder of an earlier name
            known = len(self._holders)
            if isinstance(new, ast.Lambda):
                parts = ast.Tuple([*entry, self._lazy(written)], ast.Load())
                new.body = ast.Subscript(parts, ast.Constant(-1), ast.Load())
            else:
                new.body = [*map(ast.Expr, entry), *self._eager(written)]
        definition: Definition = new
        return definition

    def _made_real(self, name: str) -> ast.expr:
        return ast.NamedExpr(_stored(name), _helper("real", _loaded(name)))

    def _eager(self, node: Any) -> Any:
        """Rewrite any part of the tree, so that each expression in it gives a real object."""
        if isinstance(node, list):
            return [self._eager(each) for each in node]
        if isinstance(node, ast.pattern):  # which takes names as they are: see `_shared_names`
            return node
        if isinstance(node, ast.expr):
            return self._real(self._lazy(node))
        if isinstance(node, ast.stmt) and (new := self._statement(node)) is not None:
            return ast.copy_location(new, node)
        return self._with_eager_parts(node) if isinstance(node, ast.AST) else node

    def _with_eager_parts(self, node: Any) -> Any:
        new = copy.copy(node)
        if isinstance(node, ast.GeneratorExp):  # only its first iterable is evaluated here and now
            first = copy.copy(node.generators[0])
            first.iter = self._looped(first.iter, None)
            new.generators = [first, *node.generators[1:]]
        elif not isinstance(node, _RUNS_LATER):
            for name, part in ast.iter_fields(node):
                setattr(new, name, self._eager(part))
        return new

    def _real(self, new: ast.expr) -> ast.expr:
        return ast.copy_location(_helper("real", new), new) if new in self._deferring else new

    def _statement(self, node: ast.stmt) -> ast.stmt | None:
        match node:
            case ast.Return(value) if value is not None:
                return ast.Return(self._lazy(value))
            case ast.Expr(value):
                return ast.Expr(self._lazy(value))
            case ast.Assign([target], value) | ast.AnnAssign(target, _, value) if value is not None:
                return self._assignment(node, target, value)
            case ast.AugAssign(ast.Name(name), op, value) if name in self._holders:
                steps = [ast.Expr(self._made_real(name))]
                update = ast.AugAssign(_stored(name), op, self._eager(value))
                return ast.If(ast.Constant(True), [*steps, update], [])
            case ast.For(target, iterable, body, orelse):
                looped = self._looped(iterable, target)
                return ast.For(self._eager(target), looped, self._eager(body), self._eager(orelse))
            case ast.With(items, body):
                return ast.With([self._context(item) for item in items], self._eager(body))
        return None

    def _assignment(self, node: ast.stmt, target: ast.expr, value: ast.expr) -> ast.stmt | None:
        match target:
            case ast.Name() if self._can_hold(target):
                new = self._lazy(value)
                if isinstance(value, ast.List | ast.Dict) and new not in self._deferring:
                    new = self._site(node, "container", new) or new  # it may be added to
                self._note_targets(new, target)
                return ast.Assign([target], new)
            case ast.Tuple(names) if all(map(self._can_hold, names)):
                new = self._lazy(value)
                self._note_targets(new, *names)
                return ast.Assign([target], self._members(new, "members"))
            case ast.Subscript(ast.Name(name) as owner, ast.Name() | ast.Constant() as key):
                operands = self._lazy(value), owner, self._eager(key)
                if name in self._holders and (store := self._site(node, "store", *operands)):
                    return ast.Expr(ast.Call(store, [], []))
        return None

    def _context(self, item: ast.withitem) -> ast.withitem:
        manager, target = self._lazy(item.context_expr), item.optional_vars
        if target is not None and not self._can_hold(target):
            manager = self._real(manager)
        entered = self._site(item, "context", manager, line=item.context_expr.lineno)
        if entered is not None and target is not None:
            self._note_targets(manager, target)
        return ast.withitem(entered or self._real(manager), self._eager(target))

    def _can_hold(self, target: ast.expr | None) -> bool:
        return isinstance(target, ast.Name) and target.id not in self._shared

    def _note_targets(self, new: ast.expr, *targets: Any) -> None:
        if new in self._deferring:
            self._holders.update(target.id for target in targets)

    def _looped(self, iterable: ast.expr, target: ast.expr | None) -> ast.expr:
        new = self._lazy(iterable)
        if not self._can_hold(target):
            return self._members(new, "real_members")
        self._note_targets(new, target)
        return self._members(new, "members")

    def _members(self, new: ast.expr, helper: str) -> ast.expr:
        return ast.copy_location(_helper(helper, new), new) if new in self._deferring else new

    def _lazy(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Name):
            if node.id in self._holders and isinstance(node.ctx, ast.Load):
                self._deferring.add(node)
            return node
        new = self._expression(node)
        if new is None:
            return self._with_eager_parts(node)  # type: ignore[no-any-return]
        ast.copy_location(new, node)
        if (line := _line_of(node)) != node.lineno:
            new.lineno, new.col_offset = line, 0
        return new

    def _expression(self, node: ast.expr) -> ast.expr | None:
        new: Any = copy.copy(node)
        match node:
            case ast.Call(ast.Name("super")):
                return None
            case ast.Call() if self._is_wanted(node):
                return self._call(node)
            case ast.Attribute(owner, name, ast.Load()) if not name.startswith("__"):
                parts = [self._lazy(owner)]
                if step := self._step(node, "attribute", ast.Constant(name), parts):
                    return step
                new.value = self._real(parts[0])
            case ast.Subscript(owner, key, ast.Load()):
                owner = self._lazy(owner)
                is_sliced = isinstance(key, ast.Slice | ast.Tuple)
                key = self._eager(key) if is_sliced else self._lazy(key)
                index = ast.Subscript(_member("index"), key, ast.Load()) if is_sliced else key
                if owner in self._deferring or not is_sliced:  # it may index another Dataset
                    if site := self._site(node, "operate", ast.Constant("getitem"), owner, index):
                        return self._outcome_of(site)
                new.value, new.slice = self._real(owner), self._real(key)
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
                new.left = self._lazy(left)  # what is deferred is never None
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                parts = [self._lazy(left), self._lazy(right)]
                if step := self._operation(node, op, parts):
                    return step
                new.left, new.right = map(self._real, parts)
                new.comparators = [new.right]
            case ast.UnaryOp(op, operand):
                parts = [self._lazy(operand)]
                if step := self._operation(node, op, parts):
                    return step
                new.operand = self._real(parts[0])
            case ast.IfExp(test, body, orelse):
                new = ast.IfExp(self._eager(test), self._lazy(body), self._lazy(orelse))
                if self._any_deferring([new.body, new.orelse]):
                    self._deferring.add(new)
            case ast.Tuple(items, ast.Load()) | ast.List(items, ast.Load()):
                new.elts = [self._argument(item) for item in items]
                return self._held(new, new.elts)
            case ast.Dict(keys, values) if None not in keys:
                new = ast.Dict(self._eager(keys), [self._lazy(value) for value in values])
                return self._held(new, new.values)
            case ast.ListComp(item, loops):
                new.generators, new.elt = self._loops(loops), self._lazy(item)
                return self._held(new, [new.elt])
            case ast.DictComp(key, value, loops):
                new.generators = self._loops(loops)
                new.key, new.value = self._eager(key), self._lazy(value)
                return self._held(new, [new.value])
            case _:
                return None
        return new  # type: ignore[no-any-return]

    def _loops(self, loops: list[ast.comprehension]) -> list[ast.comprehension]:
        return [
            ast.comprehension(x.target, self._looped(x.iter, x.target), self._eager(x.ifs), 0)
            for x in loops
        ]

    def _argument(self, node: ast.expr) -> ast.expr:
        if not isinstance(node, ast.Starred):
            return self._lazy(node)
        inner = self._lazy(node.value)
        new = ast.Starred(self._members(inner, "members"), ast.Load())
        if inner in self._deferring:
            self._deferring.add(new)
        return new

    def _call(self, node: ast.Call) -> ast.expr:
        function = node.func
        if isinstance(function, ast.Attribute) and not function.attr.startswith("__"):
            owner = self._lazy(function.value)
            if owner in self._deferring:
                function = _helper("method", owner, ast.Constant(function.attr))
            else:
                function = ast.Attribute(owner, function.attr, ast.Load())
        else:
            function = self._eager(function)
        call: Any = self._site(node, "call", function, *map(self._argument, node.args))
        call.keywords = [
            ast.keyword(each.arg, self._lazy(each.value) if each.arg else self._eager(each.value))
            for each in node.keywords
        ]
        return self._outcome_of(call)

    def _operation(self, node: ast.expr, op: ast.AST, parts: list[ast.expr]) -> ast.expr | None:
        name = _OPERATORS.get(type(op))
        return None if name is None else self._step(node, "operate", ast.Constant(name), parts)

    def _step(
        self, node: ast.expr, method: str, name: ast.expr, parts: list[ast.expr]
    ) -> ast.expr | None:
        """Return a site for a step, unless none of its `parts` may be deferred."""
        site = self._site(node, method, name, *parts) if self._any_deferring(parts) else None
        return site and self._outcome_of(site)

    def _outcome_of(self, site: ast.expr) -> ast.expr:
        self._deferring.add(outcome := ast.Call(site, [], []))
        return outcome

    def _site(self, node: Any, method: str, *args: ast.expr, line: int = 0) -> ast.expr | None:
        if not self._is_wanted(node):
            return None
        self.lines[number := self._numbers[node]] = line or _line_of(node)
        site = ast.Subscript(_loaded(SITES), ast.Constant(number), ast.Load())
        self._deferring.add(call := ast.Call(ast.Attribute(site, method, ast.Load()), [*args], []))
        return call

    def _is_wanted(self, node: ast.AST) -> bool:
        return self._only is None or self._numbers[node] in self._only

    def _held(self, new: ast.expr, parts: list[ast.expr]) -> ast.expr:
        if self._any_deferring(parts):
            self._deferring.add(new := _helper("held", new))
        return new

    def _any_deferring(self, parts: list[ast.expr]) -> bool:
        return not self._deferring.isdisjoint(parts)


def _shared_names(definition: Definition) -> set[str]:
    """Return the variables that other code can see, which must therefore hold real objects."""
    names = {"self"}
    for node in ast.walk(definition):
        if isinstance(node, ast.Global | ast.Nonlocal):
            names.update(node.names)
        elif isinstance(node, ast.Name) and node.id == "super":  # which takes the first argument
            names.update(x.arg for x in [*definition.args.posonlyargs, *definition.args.args][:1])
        elif isinstance(node, (*_RUNS_LATER, ast.pattern)) and node is not definition:
            inside = set(ast.walk(node))
            if isinstance(node, ast.GeneratorExp):
                inside -= set(ast.walk(node.generators[0].iter))
            names.update(each.id for each in inside if isinstance(each, ast.Name))
    return names


def _line_of(node: Any) -> int:
    """Python puts a method's call on the line of its name, in a chain over several lines."""
    is_method = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
    return int(node.func.end_lineno if is_method else node.lineno)


def _loaded(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _stored(name: str) -> ast.Name:
    return ast.Name(name, ast.Store())


def _member(name: str) -> ast.expr:
    return ast.Attribute(_loaded(SITES), name, ast.Load())


def _helper(name: str, *args: ast.expr) -> ast.expr:
    return ast.Call(_member(name), [*args], [])
