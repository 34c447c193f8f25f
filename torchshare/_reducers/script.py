"""Which globals a receiver has of its own, as far as the sender can tell."""

import ast
import functools
import linecache
import os
import sys
from collections.abc import Iterator
from typing import Any

MAIN = ("__main__", "__mp_main__")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def defines(namespace: dict[str, Any], name: str) -> bool:
    """Whether importing the module with these globals binds `name`. A script's guard does not run then."""
    module = namespace.get("__name__", "")
    if module in MAIN:
        path = namespace.get("__file__") or ""
        # Multiprocessing does not import a package's __main__.py again.
        return os.path.basename(path) != "__main__.py" and name in _unguarded(path)
    return namespace is getattr(sys.modules.get(module), "__dict__", None) and "__file__" in namespace


@functools.cache
def _unguarded(path: str) -> frozenset[str]:
    """The names that the script's own statements bind, and none within an `if`, `try` or loop does."""
    try:
        statements = ast.parse("".join(linecache.getlines(path))).body
    except (SyntaxError, ValueError, RecursionError):
        return frozenset()
    sure, unsure = set[str](), set[str]()
    for statement in statements:
        if isinstance(statement, _DEFINITIONS):
            sure.add(statement.name)
        elif isinstance(statement, ast.Assign):
            sure.update(*map(_bound, statement.targets))
        elif isinstance(statement, ast.AnnAssign):
            sure.update(_bound(statement.target) if statement.value else ())
        else:
            unsure.update(_bound(statement))
    return frozenset(sure - unsure)


def _bound(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, _DEFINITIONS):
            yield node.name
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
