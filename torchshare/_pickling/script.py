"""Tells which globals a receiver defines by itself, as far as the sender can know."""

import ast
import functools
import linecache
import os
import sys
from collections.abc import Iterator
from typing import Any

from .namespaces import MAIN as MAIN

_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def defines(namespace: dict[str, Any], name: str) -> bool:
    """Whether importing the module with these globals binds `name`.

    A script's `if __name__ == "__main__"` block does not run on import, so its names do not count.
    """
    module = namespace.get("__name__", "")
    if module in MAIN:
        path = namespace.get("__file__") or ""
        # Multiprocessing does not import a package's __main__.py again.
        return os.path.basename(path) != "__main__.py" and name in _unguarded(path)
    return namespace is getattr(sys.modules.get(module), "__dict__", None) and "__file__" in namespace


def child_lacks(name: str) -> bool:
    """Whether a spawn or forkserver child is sure to have no such name in its main module."""
    path = _script_of_child()
    return path is None or name in _only_guarded(path)


def child_lacks_definitions() -> bool:
    """Whether the main module may have functions or classes that such a child lacks."""
    path = _script_of_child()
    return path is None or any(
        isinstance(node, _DEFINITIONS) for each in _guards(path) for node in ast.walk(each)
    )


def _script_of_child() -> str | None:
    """The file that a child imports as its main module, or None if it imports none."""
    main = sys.modules["__main__"]
    module = getattr(getattr(main, "__spec__", None), "name", None)
    path = getattr(main, "__file__", None) or ""
    # Multiprocessing imports neither a notebook's main module, nor a package's, nor IPython's launcher.
    if module is not None and module.rpartition(".")[2] == "__main__":
        return None
    if module is None and (not path or os.path.splitext(os.path.basename(path))[0] == "ipython"):
        return None
    return path


def _guards(path: str) -> list[ast.If]:
    return [
        each for each in _statements(path) if isinstance(each, ast.If) and ast.unparse(each.test) in _GUARDS
    ]


@functools.cache
def _statements(path: str) -> list[ast.stmt]:
    try:
        return ast.parse("".join(linecache.getlines(path))).body
    except (SyntaxError, ValueError, RecursionError):
        return []


@functools.cache
def _only_guarded(path: str) -> frozenset[str]:
    """The names that the script binds under `if __name__ == "__main__"`, and nowhere else."""
    guarded, others, guards = set[str](), set[str](), _guards(path)
    for statement in _statements(path):
        if isinstance(statement, ast.If) and statement in guards:
            guarded.update(*map(_bound, statement.body))
            others.update(*map(_bound, statement.orelse))
        elif isinstance(statement, _DEFINITIONS):
            others.add(statement.name)
        else:
            others.update(_bound(statement))
    return frozenset(guarded - others)


@functools.cache
def _unguarded(path: str) -> frozenset[str]:
    """The names that the script defines or assigns at its top level, and never in an `if`, `try` or loop."""
    sure, unsure = set[str](), set[str]()
    for statement in _statements(path):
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
