"""One name has one meaning in the package."""

import ast
from collections import Counter
from pathlib import Path

import stoker


def test_no_two_classes_share_a_name():
    files = Path(stoker.__file__).parent.rglob("*.py")
    nodes = [node for file in files for node in ast.parse(file.read_text("utf-8")).body]
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert len(names) > 100 and [name for name, count in names.items() if count > 1] == []
