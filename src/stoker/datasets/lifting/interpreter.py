"""Runs the source of a function once for all rows of a batch.

It works on the real `self` and globals, anew for each batch, so it sees every change that the user
makes. It can only read: a statement that would change anything refuses the batch, as does any
error, and the user's own function then runs as if nothing had happened.
"""

import ast
import builtins
import inspect
import operator
import types
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.datasets.lifting import branches, calls, frames
from stoker.datasets.lifting.attributes import Super
from stoker.datasets.lifting.images.calls import OpenFiles
from stoker.datasets.lifting.images.composing import Chain
from stoker.datasets.lifting.images.lifted import LiftedImages
from stoker.datasets.lifting.purity import is_any
from stoker.datasets.lifting.semantics import Method, Semantics, UserCall
from stoker.datasets.lifting.varying import (
    CONTAINERS,
    MOST_ITEMS,
    Each,
    Stack,
    is_immutable,
    varies,
)
from stoker.errors import NoFastPath
from stoker.media.image.operations.registry import name_of
from stoker.usercode.source import source_of

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_,
    ast.USub: operator.neg, ast.Invert: operator.invert,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip
# Those of f-strings: none, `!s`, `!r` and `!a`.
_CONVERSIONS: dict[int, Any] = {-1: lambda x: x, ord("s"): str, ord("r"): repr, ord("a"): ascii}
_DEEPEST = 16  # calls inside calls


def interpret(
    call: UserCall, semantics: Semantics, depth: int = 0, scope_type: "type[Scope] | None" = None
) -> Any:
    """Return what a function or method of the user's gives. `depth` counts the calls around it."""
    function, args = call.function, call.args
    if isinstance(function, types.MethodType):
        args = [function.__self__, *args]
        function = function.__func__
    if (source := source_of(function)) is None:
        raise NoFastPath(
            f"it calls {name_of(function)}, whose source is a library's or not at hand"
        )
    if depth >= _DEEPEST:
        raise NoFastPath("its calls are nested too deeply")
    if function.__code__.co_flags & inspect.CO_GENERATOR:
        raise NoFastPath(f"{name_of(function)} is a generator")
    variables = _parameters(function, args, call.keywords)
    scope = (scope_type or Scope)(semantics, function, variables, depth)
    body = source.definition.body
    if not isinstance(body, list):  # a lambda's
        body = [ast.Return(body, lineno=body.lineno)]
    returned = scope.run(body)
    return None if returned is None else returned.value


def _parameters(
    function: types.FunctionType, args: list[Any], keywords: dict[str, Any]
) -> dict[str, Any]:
    code = function.__code__
    has_stars = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    if len(args) == code.co_argcount and not (keywords or code.co_kwonlyargcount or has_stars):
        return dict(zip(code.co_varnames, args, strict=False))  # many times quicker than `bind`
    bound = inspect.signature(function, follow_wrapped=False).bind(*args, **keywords)
    bound.apply_defaults()
    return dict(bound.arguments)


@dataclass(frozen=True)
class Returned:
    value: Any


@dataclass
class Scope:
    """One call of a function: its variables, and the meaning of its statements and expressions."""

    semantics: Semantics
    function: types.FunctionType
    variables: dict[str, Any]
    depth: int

    def run(self, statements: list[ast.stmt]) -> Returned | None:
        for statement in statements:
            try:
                if returned := self._run_statement(statement):
                    return returned
            except NoFastPath as refusal:
                filename = self.function.__code__.co_filename
                refusal.where = refusal.where or f"{filename}:{statement.lineno}"
                raise
        return None

    def _run_statement(self, node: ast.stmt) -> Returned | None:
        match node:
            case ast.Return(value):
                return Returned(self._optional(value))
            case ast.Assign(targets, value):
                found = self._value(value)
                for target in targets:
                    self._assign(target, found)
            case ast.AnnAssign(target, _, value) if value is not None:
                self._assign(target, self._value(value))
            case ast.AugAssign(ast.Name(name) as target, op, value) if type(op) in _OPERATORS:
                self._assign(target, self._updated(name, _OPERATORS[type(op)], self._value(value)))
            case ast.Expr(value):
                self._value(value)
            case ast.If():
                return self._run_if(node)
            case ast.Assert(test):
                if not self._is_true(self._value(test)):
                    raise NoFastPath("an assertion fails")
            case ast.For(orelse=[]):
                return self._run_for(node)
            case ast.With():
                return self._run_with(node)
            case ast.Try(body, _, orelse, []):
                # An error refuses the batch, so the handlers are never needed.
                return self.run(body) or self.run(orelse)
            case ast.Pass():
                pass
            case _:
                raise NoFastPath(f"it has a statement of the kind {type(node).__name__}")
        return None

    def _run_if(self, node: ast.If) -> Returned | None:
        name = branches.image_converted_if_needed(node)
        if name and isinstance(self.variables.get(name), LiftedImages):
            return self.run(node.body)
        truth = self.semantics.truth(self._value(node.test))
        if isinstance(truth, Each) and (found := branches.as_choice(node)):
            target, choice = found
            self._assign(target, self._chosen(choice, truth))
            return None
        return self.run(node.body if _unanimous(truth) else node.orelse)

    def _run_for(self, node: ast.For) -> Returned | None:
        iterable = self._value(node.iter)
        self.semantics.freeze(iterable)  # a change would alter the loop
        for item in self._items(iterable):
            self._assign(node.target, item)
            if returned := self.run(node.body):
                return returned
        return None

    def _run_with(self, node: ast.With) -> Returned | None:
        to_close = []
        for item in node.items:
            manager = self._value(item.context_expr)
            if is_any(manager, *self.semantics.open_files):
                to_close.append(manager)
            elif not isinstance(manager, LiftedImages | OpenFiles):
                raise NoFastPath("it has a `with` of something other than a file that it opens")
            if item.optional_vars is not None:
                self._assign(item.optional_vars, manager)
        returned = self.run(node.body)
        for file in to_close:
            file.close()
        return returned

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name) if self._is_local(name):
                self.variables[name] = value
            case ast.Tuple(targets) | ast.List(targets):
                for inner, item in zip(targets, self._items(value), strict=True):
                    self._assign(inner, item)
            case ast.Subscript(owner, index):
                container, key = self._value(owner), self._value(index)
                if not self.semantics.may_change(container) or type(key) not in (str, int):
                    raise NoFastPath("it assigns into something other than a new list or dict")
                container[key] = value
                _require_short(container)
            case _:
                raise NoFastPath(f"it assigns to {ast.unparse(target)}")

    def _updated(self, name: str, function: Callable[[Any, Any], Any], operand: Any) -> Any:
        """Return what `name += operand` and the like leave in the variable.

        An array is not changed, but replaced. That is the same if nothing else can see its memory.
        """
        before = self._variable(name)
        after = self.semantics.binary(function, before, operand)
        if is_immutable(before) or type(before) is tuple:
            return after
        others = [value for other, value in self.variables.items() if other != name]
        is_alone = self.depth == 0 and all(is_immutable(each) for each in others if varies(each))
        is_fresh = isinstance(before, Stack) and not before.is_copy
        if not (is_alone and is_fresh and isinstance(after, Stack)):
            raise NoFastPath(f"it changes {name} in place")
        if (after.array.dtype, after.array.shape) != (before.array.dtype, before.array.shape):
            raise NoFastPath(f"it changes {name} in place, by a value of another type")
        return after

    def _value(self, node: ast.expr) -> Any:
        semantics = self.semantics
        match node:
            case ast.Name(name):
                return self._variable(name)
            case ast.Attribute():
                # A method stands only for a call. As a value it would pass for true, and not None.
                found = self._attribute(node)
                is_method = isinstance(found, Method)
                return semantics.field_of_records(found.owner, found.name) if is_method else found
            case ast.Constant(value):
                return value
            case ast.Subscript(owner, key):
                return self._follow(semantics.item(self._value(owner), self._value(key)))
            case ast.Call():
                return self._call(node)
            case ast.Tuple(items):
                return _require_short(tuple(self._values(items)))
            case ast.List(items):
                return self._new_list(self._values(items))
            case ast.ListComp(element, [loop]):
                return self._new_list([scope._value(element) for scope in self._turns(loop)])
            case ast.Dict(keys, values) if None not in keys:
                pairs = zip(keys, values, strict=True)
                return self._new_dict([(self._optional(k), self._value(v)) for k, v in pairs])
            case ast.DictComp(key, value, [loop]):
                turns = self._turns(loop)
                return self._new_dict([(each._value(key), each._value(value)) for each in turns])
            case ast.Slice(lower, upper, step):
                return slice(self._optional(lower), self._optional(upper), self._optional(step))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return semantics.binary(_OPERATORS[type(op)], self._value(left), self._value(right))
            case ast.UnaryOp(ast.Not(), operand):
                return not self._is_true(self._value(operand))
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return semantics.row_by_row(_OPERATORS[type(op)], self._value(operand))
            case ast.BoolOp(op, [*operands, last]):
                for operand in operands:
                    if self._is_true(found := self._value(operand)) == isinstance(op, ast.Or):
                        return found
                return self._value(last)
            case ast.Compare():
                return self._compare_all(node)
            case ast.IfExp(test):
                name, conversion = branches.conversion_if_needed(node) or ("", node)
                if isinstance(self.variables.get(name), LiftedImages):
                    return self._value(conversion)
                return self._chosen(node, semantics.truth(self._value(test)))
            case ast.JoinedStr(pieces):
                return semantics.row_by_row(lambda *texts: "".join(texts), *self._values(pieces))
            case ast.FormattedValue(value, conversion, spec):
                convert = _CONVERSIONS[conversion]
                fields = [self._value(value), self._value(spec) if spec else ""]
                return semantics.row_by_row(lambda x, how: format(convert(x), how), *fields)
        raise NoFastPath(f"it has an expression of the kind {type(node).__name__}")

    def _optional(self, node: ast.expr | None) -> Any:
        return None if node is None else self._value(node)

    def _values(self, nodes: list[ast.expr]) -> list[Any]:
        found = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                found += self._items(self._value(node.value))
            else:
                found.append(self._value(node))
        return found

    def _is_true(self, value: Any) -> bool:
        return _unanimous(self.semantics.truth(value))

    def _is_local(self, name: str) -> bool:
        code = self.function.__code__
        return name in code.co_varnames or name in code.co_cellvars or name in self.variables

    def _variable(self, name: str) -> Any:
        function = self.function
        _require_public(name)
        if self._is_local(name):
            return self.variables[name]
        if name in (free := function.__code__.co_freevars):
            found = (function.__closure__ or ())[free.index(name)].cell_contents
        elif name in function.__globals__:
            found = function.__globals__[name]
        else:
            found = getattr(builtins, name)
        return self.semantics.note_existing(found)

    def _attribute(self, node: ast.Attribute) -> Any:
        _require_public(node.attr)
        return self._follow(self.semantics.attribute(self._value(node.value), node.attr))

    def _follow(self, result: Any) -> Any:
        """Return the result of a step, after interpreting it if it is a call of the user's code."""
        if isinstance(result, UserCall):
            return interpret(result, self.semantics, self.depth + 1, type(self))
        if isinstance(result, Chain):
            value = result.value
            for function in result.functions:
                value = self._follow(self._apply(function, [value], {}))
            return value
        return result

    def _call(self, node: ast.Call) -> Any:
        if isinstance(node.func, ast.Attribute):
            function = self._attribute(node.func)
        else:
            function = self._value(node.func)
        if function is super:
            if node.args:
                return Super(*self._values(node.args))
            instance = self.variables[self.function.__code__.co_varnames[0]]
            return Super(self._variable("__class__"), instance)
        match node.args:
            case [ast.GeneratorExp(element, loops)] if is_any(function, tuple, list):
                args = [self._value(ast.ListComp(element, loops))]  # they take all of it at once
            case _:
                args = self._values(node.args)
        return self._follow(self._apply(function, args, self._keywords(node)))

    def _apply(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        return calls.call(self.semantics, function, args, keywords)

    def _keywords(self, node: ast.Call) -> dict[str, Any]:
        keywords: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self._value(keyword.value)
            given = {keyword.arg: value} if keyword.arg else value
            if type(given) is not dict or given.keys() & keywords.keys():
                raise NoFastPath("it unpacks something other than a dict of further keywords")
            keywords |= given
        return keywords

    def _new_list(self, items: list[Any]) -> Any:
        return self.semantics.note_built(_require_short(items))

    def _new_dict(self, pairs: list[tuple[Any, Any]]) -> Any:
        if not all(type(key) in (str, int) for key, _ in pairs):
            raise NoFastPath("it builds a dict with keys other than fixed text or ints")
        return self.semantics.note_built(_require_short(dict(pairs)))

    def _items(self, value: Any) -> list[Any]:
        """Return what iterating gives, which must be as many items in every row."""
        if type(value) in (*CONTAINERS, range, type({}.keys())):
            return list(_require_short(value))
        if (cells := frames.unpacked(value)) is not None:
            return cells
        lengths = set()
        if isinstance(value, Stack) and value.row_shape and value.kind != "image":
            lengths = {value.row_shape[0]}
        elif isinstance(value, Each) and set(map(type, value.items)) <= {tuple, list, np.ndarray}:
            lengths = set(map(len, value.items))
        if len(lengths) != 1:
            raise NoFastPath("it loops over something that is unknown, or differs between rows")
        return [self.semantics.item(value, at) for at in _require_short(range(lengths.pop()))]

    def _turns(self, loop: ast.comprehension) -> list["Scope"]:
        """Return a scope for each turn of a comprehension, which has variables of its own."""
        names = [node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name)]
        scopes = []
        for item in self._items(self._value(loop.iter)):
            scope = replace(self, variables=self.variables | dict.fromkeys(names))
            scope._assign(loop.target, item)
            if all(scope._is_true(scope._value(test)) for test in loop.ifs):
                scopes.append(scope)
        return scopes

    def _chosen(self, node: ast.IfExp, truth: bool | Each) -> Any:
        """`truth` is the test's value. Evaluating a test again would repeat its random draws."""
        if not isinstance(truth, Each) or not branches.is_choice(node):
            return self._value(node.body if _unanimous(truth) else node.orelse)
        count_before = self.semantics.images.count
        options = self._value(node.body), self._value(node.orelse)
        if self.semantics.images.count > count_before:  # they might draw for rows that would not
            raise NoFastPath("it transforms the images of only some rows")
        if not is_immutable(options):
            raise NoFastPath("it chooses between things other than numbers or text, by the row")
        return self.semantics.row_by_row(lambda test, a, b: a if test else b, truth, *options)

    def _compare_all(self, node: ast.Compare) -> Any:
        left, result = self._value(node.left), True
        for op, operand in zip(node.ops, node.comparators, strict=True):
            if not self._is_true(result):
                break
            right = self._value(operand)
            result = self._compare(op, left, right)
            left = right
        return result

    def _compare(self, op: ast.cmpop, left: Any, right: Any) -> Any:
        row_by_row = self.semantics.row_by_row
        if isinstance(op, ast.Is | ast.IsNot):
            if right is not None and (varies(left) or varies(right)):
                raise NoFastPath("it compares identities")
            test = operator.is_ if isinstance(op, ast.Is) else operator.is_not
            if isinstance(left, Each):
                return row_by_row(test, left, None, trusts_first=True)
            return test(left, right)
        if isinstance(op, ast.In | ast.NotIn):
            search = operator.contains if isinstance(op, ast.In) else _lacks
            return row_by_row(search, right, left, trusts_first=type(right) in (dict, set))
        return row_by_row(_OPERATORS[type(op)], left, right)


def _lacks(container: Any, item: Any, /) -> bool:
    return item not in container


def _unanimous(truth: bool | Each) -> bool:
    if isinstance(truth, Each):
        raise NoFastPath("a condition differs between the rows of a batch")
    return truth


def _require_short(container: Any) -> Any:
    if len(container) > MOST_ITEMS:
        raise NoFastPath(f"it builds or loops over more than {MOST_ITEMS} items")
    return container


def _require_public(name: str) -> None:
    """Within a class, Python renames `__name`, and the syntax tree does not show that."""
    if name.startswith("__") and not name.endswith("__"):
        raise NoFastPath("it uses a private name")
