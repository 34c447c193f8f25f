"""Imports point down the list in docs/architecture.md."""

import ast
import re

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
