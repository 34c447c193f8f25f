"""Imports point down the list in docs/architecture.md."""

import ast
import graphlib
import re

import pytest

from .support import ROOT

PACKAGE = ROOT / "torchshare"


def layers():
    table = (ROOT / "docs/architecture.md").read_text().split("## Layout")[1].split("##")[0]
    rows = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    return {name: depth for depth, row in enumerate(rows) for name in re.findall(r"`(\w+)/?`", row)}


def imports_of(path):
    """The top-level parts of the package that a file imports."""
    folders = path.relative_to(PACKAGE).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level > len(folders):
            names = [node.module.split(".")[0]] if node.module else [alias.name for alias in node.names]
            yield from ("__init__" if name == "__version__" else name for name in names)


def test_no_import_points_up():
    depth = layers()
    edges = {
        (path.relative_to(PACKAGE).with_suffix("").parts[0], target)
        for path in PACKAGE.rglob("*.py")
        for target in imports_of(path)
    }
    assert len(edges) > 50
    assert [(source, target) for source, target in edges if depth[target] < depth[source]] == []


def module_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return parts[:-1] if parts[-1] == "__init__" else parts


def imported_at_the_top(path, modules):
    """The project's modules that a file imports while it is itself imported."""
    own = module_of(path)
    package = own if path.stem == "__init__" else own[:-1]
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else ()
            source = (*start, *(node.module.split(".") if node.module else ()))
            named = {
                (*source, alias.name) if (*source, alias.name) in modules else source for alias in node.names
            }
            yield from named & modules - {own}


@pytest.mark.parametrize("folder", ["torchshare", "benchmarks"])
def test_no_files_import_each_other(folder):
    """An import inside a function may close a circle, where the work itself is recursive."""
    paths = list((ROOT / folder).rglob("*.py"))
    modules = set(map(module_of, paths))
    graph = {module_of(path): set(imported_at_the_top(path, modules)) for path in paths}
    assert sum(map(len, graph.values())) > 20
    graphlib.TopologicalSorter(graph).prepare()
