"""Recognises the conditions that can be lifted although rows take different branches."""

import ast


def image_converted_if_needed(node: ast.If) -> str | None:
    """Return the variable of `if image.mode != m: image = image.convert(m)`, if this is that.

    Converting every image gives the same pixels, and lets a batch have files of several modes.
    """
    match node.test:
        case ast.Compare(ast.Attribute(ast.Name(name), "mode"), _, [ast.Constant(mode)]):
            idiom = f"if {name}.mode != {mode!r}:\n    {name} = {name}.convert({mode!r})"
            return name if ast.unparse(node) == idiom else None
    return None


def conversion_if_needed(node: ast.IfExp) -> tuple[str, ast.expr] | None:
    """Return the variable and the call of `image if image.mode == m else image.convert(m)`."""
    match node.test:
        case ast.Compare(ast.Attribute(ast.Name(name), "mode"), [op], [ast.Constant(mode)]):
            same, other = (node.body, node.orelse)[:: 1 if isinstance(op, ast.Eq) else -1]
            texts = ast.unparse(same), ast.unparse(other)
            if isinstance(op, ast.Eq | ast.NotEq) and texts == (name, f"{name}.convert({mode!r})"):
                return name, other
    return None


def is_choice(node: ast.expr) -> bool:
    """Whether an expression only picks among constants and variables, as `1 if dog else 0` does."""
    match node:
        case ast.IfExp(_, body, orelse):
            return is_choice(body) and is_choice(orelse)
        case ast.Constant() | ast.Name() | ast.UnaryOp(ast.USub(), ast.Constant()):
            return True
    return False


def as_choice(node: ast.If) -> tuple[ast.Name, ast.IfExp] | None:
    """Rewrite `if a: x = 1`, with any `elif` and `else` of that form, as `x` and its choice."""
    match node.body:
        case [ast.Assign([ast.Name(name) as target])]:
            value = _assigned([node], name)
            if isinstance(value, ast.IfExp) and is_choice(value):
                return target, value
    return None


def _assigned(block: list[ast.stmt], name: str) -> ast.expr | None:
    """Return an expression for what a variable is after a block that does nothing but set it."""
    match block:
        case []:
            return ast.Name(name)
        case [ast.Assign([ast.Name(target)], value)] if target == name:
            return value
        case [ast.If(test, body, orelse)]:
            first, second = _assigned(body, name), _assigned(orelse, name)
            return ast.IfExp(test, first, second) if first and second else None
    return None
