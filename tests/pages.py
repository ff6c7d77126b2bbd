"""Runs the Python in a page of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def code_of(page):
    return "\n".join(re.findall(r"(?s)```python\n(.*?)```", page.read_text("utf-8")))


def run(page):
    exec(compile(code_of(page), str(page), "exec"), names := {"__name__": "docs"})
    return names
