"""Which globals a receiver has of its own, as far as the sender can tell."""

import ast
import functools
import linecache
import sys
from collections.abc import Iterator
from typing import Any

MAIN = ("__main__", "__mp_main__")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def defines(namespace: dict[str, Any], name: str) -> bool:
    """Whether importing the module with these globals binds `name`. A script's guard does not run then."""
    module = namespace.get("__name__", "")
    if module in MAIN:
        return name in _unguarded(namespace.get("__file__") or "")
    return namespace is getattr(sys.modules.get(module), "__dict__", None) and "__file__" in namespace


@functools.cache
def _unguarded(path: str) -> frozenset[str]:
    try:
        return frozenset(_bound(ast.parse("".join(linecache.getlines(path)))))
    except (SyntaxError, ValueError, RecursionError):
        return frozenset()


def _bound(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _SCOPES):
        yield node.name
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not (isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)):
        for child in ast.iter_child_nodes(node):
            yield from _bound(child)
