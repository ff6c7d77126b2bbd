"""Runs the source of `__getitem__` once for all rows of a batch.

It works on the real `self` and globals, anew for each batch, so it sees every change that the user
makes. It can only read: a statement that would change anything refuses the batch, as does any
error, and the user's own function then runs as if nothing had happened.
"""

import ast
import builtins
import inspect
import operator
import types
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.datasets.lifting import branches, frames
from stoker.datasets.lifting.files import is_h5py
from stoker.datasets.lifting.image_calls import OpenFiles
from stoker.datasets.lifting.pictures import Pictures
from stoker.datasets.lifting.purity import PATHS
from stoker.datasets.lifting.semantics import Method, Readers, Semantics, unanimous
from stoker.datasets.lifting.varying import MOST_ITEMS, Each, Stack, Varying, varies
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
_CONVERSIONS = {-1: lambda value: value, ord("s"): str, ord("r"): repr, ord("a"): ascii}
_SCALARS = (type(None), bool, int, float, str, *PATHS)
_DEEPEST = 16  # calls inside calls


@dataclass(frozen=True)
class _Returned:
    value: Any


@dataclass(frozen=True)
class _Super:
    """What `super()` gives."""

    proxy: Any


class Lifter:
    """Lifts the calls of one batch. `semantics` has what they have done so far."""

    def __init__(self, count: int, readers: Readers) -> None:
        self.semantics, self._depth = Semantics(count, readers, self.follow), 0

    def follow(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        """Return what a function or method of the user's gives."""
        if isinstance(function, types.MethodType):
            function, args = function.__func__, [function.__self__, *args]
        if (source := source_of(function)) is None or self._depth >= _DEEPEST:
            raise NoFastPath(
                f"it calls {name_of(function)}, whose source is a library's or not at hand"
            )
        code = function.__code__
        if (
            keywords
            or len(args) != code.co_argcount
            or code.co_kwonlyargcount
            or code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        ):
            bound = inspect.signature(function, follow_wrapped=False).bind(*args, **keywords)
            bound.apply_defaults()
            variables = dict(bound.arguments)
        else:
            variables = dict(zip(code.co_varnames, args, strict=False))
        if code.co_flags & inspect.CO_GENERATOR:
            raise NoFastPath(f"{name_of(function)} is a generator")
        self._depth += 1
        try:
            frame = _CallFrame(self.semantics, function, variables, self._depth == 1)
            return frame.run(source.definition)
        finally:
            self._depth -= 1


class _CallFrame:
    """One call of a function: its variables, and the meaning of its statements and expressions."""

    def __init__(
        self,
        semantics: Semantics,
        function: types.FunctionType,
        variables: dict[str, Any],
        is_outermost: bool = False,
    ) -> None:
        self._steps, self._function, self._variables = semantics, function, variables
        self._is_outermost = is_outermost

    def run(self, definition: ast.FunctionDef | ast.Lambda) -> Any:
        body = definition.body
        returned = self._block(
            body if isinstance(body, list) else [ast.Return(body, lineno=body.lineno)]
        )
        return returned and returned.value

    def _block(self, statements: list[ast.stmt]) -> _Returned | None:
        for statement in statements:
            try:
                if returned := self._statement(statement):
                    return returned
            except NoFastPath as refusal:
                refusal.where = (
                    refusal.where or f"{self._function.__code__.co_filename}:{statement.lineno}"
                )
                raise
        return None

    def _statement(self, node: ast.stmt) -> _Returned | None:
        match node:
            case ast.Return(value):
                return _Returned(value and self._value(value))
            case ast.Assign(targets, value):
                found = self._value(value)
                for target in targets:
                    self._assign(target, found)
            case ast.AnnAssign(target, _, value) if value is not None:
                self._assign(target, self._value(value))
            case ast.AugAssign(ast.Name(name) as target, op, value) if type(op) in _OPERATORS:
                self._assign(target, self._update(name, _OPERATORS[type(op)], self._value(value)))
            case ast.Expr(value):
                self._value(value)
            case ast.If():
                return self._if(node)
            case ast.Assert(test):
                if not self._is_true(test):
                    raise NoFastPath("an assertion fails")
            case ast.For(target, items, body, []):
                turns = self._items(looped := self._value(items))
                if id(looped) in self._steps.own_containers:  # a change would alter the loop
                    del self._steps.own_containers[id(looped)]
                for item in turns:
                    self._assign(target, item)
                    if returned := self._block(body):
                        return returned
            case ast.With(items, body):
                return self._with(items, body)
            case ast.Try(body, _, orelse, []):
                # An error refuses the batch, so the handlers are never needed.
                return self._block(body) or self._block(orelse)
            case ast.Pass():
                pass
            case _:
                raise NoFastPath(f"it has a statement of the kind {type(node).__name__}")
        return None

    def _if(self, node: ast.If) -> _Returned | None:
        name = branches.image_converted_if_needed(node)
        if name and isinstance(self._variables.get(name), Pictures):
            return self._block(node.body)
        truth = self._steps.truths(self._value(node.test))
        if isinstance(truth, Each) and (found := branches.as_choice(node)):
            target, choice = found
            self._assign(target, self._choice(choice, truth))
            return None
        return self._block(node.body if unanimous(truth) else node.orelse)

    def _choice(self, node: ast.IfExp, truth: bool | Each) -> Any:
        """`truth` is the test's value. Evaluating a test again would repeat its random draws."""
        steps = self._steps
        if not isinstance(truth, Each) or not branches.is_choice(node):
            return self._value(node.body if unanimous(truth) else node.orelse)
        pictures = len(steps.images.batch.pictures)
        options = self._value(node.body), self._value(node.orelse)
        if len(steps.images.batch.pictures) > pictures:  # they might draw for rows that would not
            raise NoFastPath("it transforms the images of only some rows")
        # The rows would share one object, where the user's code makes each its own.
        if not all(map(_is_scalar, options)):
            raise NoFastPath("it chooses between things other than numbers or text, by the row")
        return steps.row_by_row(lambda test, a, b: a if test else b, truth, *options)

    def _update(self, name: str, function: Any, operand: Any) -> Any:
        """Return what `name += operand` and the like leave in the variable.

        An array is not changed, but replaced. That is the same if nothing else can see its memory.
        """
        before = self._name(name)
        after = self._steps.binary(function, before, operand)
        if _is_scalar(before) or type(before) is tuple:
            return after
        others = [value for other, value in self._variables.items() if other != name]
        is_alone = self._is_outermost and all(_is_scalar(x) for x in others if varies(x))
        is_fresh = isinstance(before, Stack) and not before.is_copy
        if not (is_alone and is_fresh and isinstance(after, Stack)):
            raise NoFastPath(f"it changes {name} in place")
        if (after.array.dtype, after.array.shape) != (before.array.dtype, before.array.shape):
            raise NoFastPath(f"it changes {name} in place, by a value of another type")
        return after

    def _with(self, items: list[ast.withitem], body: list[ast.stmt]) -> _Returned | None:
        managers = []
        for item in items:
            managers.append(manager := self._value(item.context_expr))
            is_own_file = is_h5py(manager, "File") and any(manager is f for f in self._steps.opened)
            if not is_own_file and not isinstance(manager, Pictures | OpenFiles):
                raise NoFastPath("it has a `with` of something other than a file that it opens")
            if item.optional_vars is not None:
                self._assign(item.optional_vars, manager)
        returned = self._block(body)
        for manager in managers:
            if not isinstance(manager, Varying):
                manager.close()
        return returned

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name) if self._is_local(name):
                self._variables[name] = value
            case ast.Tuple(parts) | ast.List(parts):
                for part, item in zip(parts, self._items(value), strict=True):
                    self._assign(part, item)
            case ast.Subscript(owner, key):
                container, place = self._value(owner), self._value(key)
                if id(container) not in self._steps.own_containers or type(place) not in (str, int):
                    raise NoFastPath(
                        "it assigns into something other than a list or dict of its own"
                    )
                container[place] = value
                self._checked(container)
            case _:
                raise NoFastPath(f"it assigns to {ast.unparse(target)}")

    def _is_local(self, name: str) -> bool:
        code = self._function.__code__
        return name in code.co_varnames or name in code.co_cellvars or name in self._variables

    def _items(self, value: Any) -> list[Any]:
        """Return what iterating gives, which must be as many items in every row."""
        if type(value) in (tuple, list, dict, range, type({}.keys())) and len(value) <= MOST_ITEMS:
            return list(value)
        if (cells := frames.unpacked(value)) is not None:
            return cells
        if isinstance(value, Stack) and value.row_shape and value.kind != "image":
            length = value.row_shape[0]
        elif isinstance(value, Each) and set(map(type, value.items)) <= {tuple, list, np.ndarray}:
            length = len(value.items[0]) if len(set(map(len, value.items))) == 1 else MOST_ITEMS + 1
        else:
            raise NoFastPath("it loops over something that is long, or differs between rows")
        return [self._steps.item(value, at) for at in self._items(range(length))]

    def _is_true(self, node: ast.expr) -> bool:
        return self._steps.truth(self._value(node))

    def _name(self, name: str) -> Any:
        function = self._function
        if self._is_local(name):
            return self._variables[name]
        if name in (free := function.__code__.co_freevars):
            return (function.__closure__ or ())[free.index(name)].cell_contents
        if name.startswith("__") and not name.endswith("__"):
            raise NoFastPath("it uses a private name")
        return (
            function.__globals__[name] if name in function.__globals__ else getattr(builtins, name)
        )

    def _value(self, node: ast.expr) -> Any:
        steps = self._steps
        match node:
            case ast.Name(name):
                return self._name(name)
            case ast.Attribute():
                # A method stands only for a call. As a value it would pass for true, and not None.
                found = self._attribute(node)
                return steps.attribute_of_each(found) if isinstance(found, Method) else found
            case ast.Constant(value):
                return value
            case ast.Subscript(owner, key):
                return steps.item(self._value(owner), self._value(key))
            case ast.Call():
                return self._call(node)
            case ast.Tuple(parts):
                return self._checked(tuple(self._values(parts)))
            case ast.List(parts):
                return steps.built(self._checked(self._values(parts)))
            case ast.Dict(keys, values):
                return self._dict(
                    [
                        (key and self._value(key), self._value(v))
                        if key
                        else _refuse("it unpacks a dict")
                        for key, v in zip(keys, values, strict=True)
                    ]
                )
            case ast.Slice(lower, upper, step):
                return slice(*(part and self._value(part) for part in (lower, upper, step)))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return steps.binary(_OPERATORS[type(op)], self._value(left), self._value(right))
            case ast.UnaryOp(ast.Not(), operand):
                return not self._is_true(operand)
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return steps.row_by_row(_OPERATORS[type(op)], self._value(operand))
            case ast.BoolOp(op, parts):
                for part in parts[:-1]:
                    if steps.truth(found := self._value(part)) == isinstance(op, ast.Or):
                        return found
                return self._value(parts[-1])
            case ast.Compare(left, [op], [right]):
                return self._compare(op, self._value(left), self._value(right))
            case ast.Compare(left, [op, *ops], [right, *rights]):
                first = self._compare(op, self._value(left), self._value(right))
                return self._value(ast.Compare(right, ops, rights)) if steps.truth(first) else first
            case ast.IfExp(test):
                return self._choice(node, steps.truths(self._value(test)))
            case ast.JoinedStr(parts):
                return steps.row_by_row(lambda *texts: "".join(texts), *self._values(parts))
            case ast.FormattedValue(value, conversion, spec):
                convert = _CONVERSIONS[conversion]
                return steps.row_by_row(
                    lambda x, how: format(convert(x), how),
                    self._value(value),
                    self._value(spec) if spec else "",
                )
            case ast.ListComp(element, [loop]):
                return steps.built(
                    self._checked([each._value(element) for each in self._loop(loop)])
                )
            case ast.DictComp(key, value, [loop]):
                return self._dict(
                    [(each._value(key), each._value(value)) for each in self._loop(loop)]
                )
        raise NoFastPath(f"it has an expression of the kind {type(node).__name__}")

    def _attribute(self, node: Any) -> Any:
        owner = self._value(node.value)
        if isinstance(owner, _Super):
            return _inherited(owner, node.attr)
        return self._steps.attribute(owner, node.attr)

    def _values(self, nodes: list[ast.expr]) -> list[Any]:
        found = []
        for node in nodes:
            found += (
                self._items(self._value(node.value))
                if isinstance(node, ast.Starred)
                else [self._value(node)]
            )
        return found

    def _dict(self, pairs: list[tuple[Any, Any]]) -> Any:
        if not all(type(key) in (str, int) for key, _ in pairs):
            raise NoFastPath("it builds a dict with keys other than fixed text or ints")
        return self._steps.built(self._checked(dict(pairs)))

    def _checked(self, container: Any) -> Any:
        if len(container) > MOST_ITEMS:
            raise NoFastPath("it builds a long container")
        return container

    def _loop(self, loop: ast.comprehension) -> list["_CallFrame"]:
        """Return a frame for each turn of a comprehension, which has variables of its own."""
        frames, names = (
            [],
            [node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name)],
        )
        for item in self._items(self._value(loop.iter)):
            frame = _CallFrame(self._steps, self._function, self._variables | dict.fromkeys(names))
            frame._assign(loop.target, item)
            if all(map(frame._is_true, loop.ifs)):
                frames.append(frame)
        return frames

    def _compare(self, op: ast.cmpop, left: Any, right: Any) -> Any:
        steps = self._steps
        if isinstance(op, ast.Is | ast.IsNot):
            if right is not None and (varies(left) or varies(right)):
                raise NoFastPath("it compares identities")
            test = operator.is_ if isinstance(op, ast.Is) else operator.is_not
            return (
                steps.row_by_row(test, left, None, unchecked=1)
                if isinstance(left, Each)
                else test(left, right)
            )
        if isinstance(op, ast.In | ast.NotIn):
            is_wanted = isinstance(op, ast.In)
            return steps.row_by_row(
                lambda owner, key: (key in owner) == is_wanted,
                right,
                left,
                unchecked=int(type(right) in (dict, set)),
            )
        return steps.row_by_row(_OPERATORS[type(op)], left, right)

    def _call(self, node: ast.Call) -> Any:
        is_method = isinstance(node.func, ast.Attribute)
        function = self._attribute(node.func) if is_method else self._value(node.func)
        if function is super:
            first = self._variables[self._function.__code__.co_varnames[0]]
            return _Super(super(*(self._values(node.args) or (self._name("__class__"), first))))
        # A generator is made a list, which is the same to a call that takes all of it at once.
        takes_all = any(function is each for each in (tuple, list))
        args = self._values(
            [
                ast.ListComp(a.elt, a.generators)
                if takes_all and isinstance(a, ast.GeneratorExp)
                else a
                for a in node.args
            ]
        )
        keywords: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self._value(keyword.value)
            keywords |= (
                {keyword.arg: value}
                if keyword.arg
                else value
                if type(value) is dict
                else _refuse("it unpacks a mapping")
            )
        return self._steps.call(function, args, keywords)


def _inherited(parent: _Super, name: str) -> Any:
    kinds = type(parent.proxy.__self__).__mro__
    later = kinds[kinds.index(parent.proxy.__thisclass__) + 1 :]
    found = next((vars(kind)[name] for kind in later if name in vars(kind)), None)
    return (
        getattr(parent.proxy, name)
        if isinstance(found, types.FunctionType)
        else _refuse(f"it uses super().{name}")
    )


def _is_scalar(value: Any) -> bool:
    if isinstance(value, Stack):
        return value.kind == "int" or (value.kind == "numpy" and not value.row_shape)
    items = value.items if isinstance(value, Each) else [value]
    return all(type(item) in _SCALARS or isinstance(item, np.number) for item in items)


def _refuse(reason: str) -> Any:
    raise NoFastPath(reason)
