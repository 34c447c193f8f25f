"""Imports point down the list in docs/architecture.md, and form no circle. Those in functions count too."""

import ast
import graphlib
import re

import pytest

from .support import ROOT


def layers():
    table = (ROOT / "docs/architecture.md").read_text().split("## Layout")[1].split("##")[0]
    rows = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    return {name: depth for depth, row in enumerate(rows) for name in re.findall(r"`(\w+)/?`", row)}


def module_of(path, root):
    parts = path.relative_to(root).with_suffix("").parts
    return parts[:-1] if parts[-1] == "__init__" else parts


def named_in(path, own):
    """Every dotted name that a file imports, or has as a string, which `import_module` could be given."""
    package = own if path.stem == "__init__" else own[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else ()
            source = (*start, *(node.module.split(".") if node.module else ()))
            yield from ((*source, alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (
                tuple(each.value.split(".")) for each in node.args[:1] if isinstance(each, ast.Constant)
            )


def graph_of(folder, root=ROOT):
    """For each module of the folder, those of the folder that it imports."""
    paths = {module_of(path, root): path for path in (root / folder).rglob("*.py")}
    modules = {*paths, (folder, "_native")}
    return {
        own: {name if name in modules else name[:-1] for name in named_in(path, own)} & modules - {own}
        for own, path in paths.items()
    }


def upward(graph, depth):
    def depth_of(module):
        return depth[module[1] if module[1:] else "__init__"]

    return [
        (source, target)
        for source in graph
        for target in graph[source]
        if depth_of(target) < depth_of(source)
    ]


def test_no_import_points_up():
    graph = graph_of("torchshare")
    assert sum(map(len, graph.values())) > 300
    assert upward(graph, layers()) == []


@pytest.mark.parametrize("folder", ["torchshare", "benchmarks"])
def test_there_is_no_circle(folder):
    graphlib.TopologicalSorter(graph_of(folder)).prepare()


def test_imports_inside_functions_are_seen(tmp_path):
    (tmp_path / "p").mkdir()
    (tmp_path / "p/high.py").write_text("def f():\n    from . import low")
    (tmp_path / "p/low.py").write_text("def f():\n    importlib.import_module('p.high')")
    graph = graph_of("p", tmp_path)
    assert upward(graph, {"high": 0, "low": 1}) == [(("p", "low"), ("p", "high"))]
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(graph).prepare()
