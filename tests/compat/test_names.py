"""Every private name that the package uses is listed, and the loss of one turns off its features alone."""

import ast
import re
import sys
import types

import pytest

from tests.support import ROOT
from torchshare._compat import names, probes
from torchshare._patches import table
from torchshare._patches.installation import Feature, Installation, Patch

from .scenarios import run_scenarios

PACKAGE = ROOT / "torchshare"
# These begin with an underscore, but Python documents them.
DOCUMENTED = {"_asdict", "_exit", "_fields", "_getframe", "_make", "_replace"}
LOOK_UPS = {"getattr", "hasattr", "setattr", "find", "lookup", "get", "pop", "import_module"}


def private_parts(dotted):
    return {part for part in dotted.split(".") if re.fullmatch(r"_[A-Za-z]\w*", part)}


def names_in(tree):
    """The private names that a file takes from other objects, as attributes, imports or look-ups."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in LOOK_UPS:
            yield from filter(None, map(text_of, node.args))
        elif isinstance(node, ast.Subscript):
            yield text_of(node.slice)
        elif isinstance(node, ast.Tuple | ast.Set):
            yield from map(text_of, node.elts)


def text_of(node):
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def members_in(tree):
    """The classes that a file defines, with their methods and attributes."""
    for cls in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        yield cls.name
        for node in ast.walk(cls):
            if isinstance(node, ast.FunctionDef):
                yield node.name
            elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
                own = re.fullmatch(r"(self\.)?(\w+)", ast.unparse(node))
                yield own[2] if own else ""


def unlisted(package):
    needs = [*names.OPTIONAL, *(need for needs in names.NEEDS.values() for need in needs)]
    needs += [change for feature in table.FEATURES for change in feature.changes if type(change) is Patch]
    known = DOCUMENTED.union(names.INCIDENTAL, names.FOUNDATIONS, *map(private_parts, map(str, needs)))
    files = [path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".pyi")]
    known |= {part for path in files for part in (path.stem, path.parent.name)}
    trees = {path: ast.parse(path.read_text()) for path in package.rglob("*.py")}
    used = {path: set(names_in(tree)) for path, tree in trees.items()}
    used |= {path: set(re.findall(r'"([\w.]+)"', path.read_text())) for path in package.rglob("*.cpp")}
    own = {name for tree in trees.values() for name in members_in(tree)}
    return {
        f"{path.relative_to(package)}: {name}"
        for path, texts in used.items()
        for name in set().union(*map(private_parts, texts)) - known - own
        if not name.startswith("_torchshare")
    }


def test_every_private_name_is_listed():
    assert unlisted(PACKAGE) == set(), (
        "Add each to torchshare/_compat/names.py, under the feature that uses it."
    )


def test_the_search_finds_each_way_to_use_a_name(tmp_path):
    (tmp_path / "a.py").write_text(
        "from torch._a import _b\nx._c\ngetattr(x, '_d')\nvars(x)['_e']\nx._values()"
    )
    (tmp_path / "b.cpp").write_text('PyObject_GetAttrString(x, "_f");')
    assert {line[-2:] for line in unlisted(tmp_path)} == {"_a", "_b", "_c", "_d", "_e", "_f"}


def test_every_probe_passes_on_this_torch():
    from torchshare._commands import doctor

    assert "features: all work" in doctor.report() and probes.failures() == {}


@pytest.mark.slow
@pytest.mark.timeout(420)
def test_each_name_may_go_or_change():
    """The losses are worked out here, and each is tried in a fork of a process that has only torch."""
    losses = {}
    for feature, needs in names.NEEDS.items():
        for need in needs if probes.works(feature) else ():  # Joblib may not be installed.
            ways = ["rename"] if type(need) is names.Field else ["remove"]
            ways += ["add a parameter"] if getattr(need, "arguments", None) is not None else []
            for way in ways:
                losses.setdefault((need.module, str(need)[len(need.module) + 1 :], way), set()).add(feature)
    for feature in table.FEATURES:
        for patch in (change for change in feature.changes if type(change) is Patch and not change.adds):
            # A replacement that names no parameter serves any signature.
            replacement = getattr(probes.find(patch.module, patch.attribute), "__code__", None)
            ways = ["drop the parameters"] if replacement and replacement.co_argcount else []
            for way in ways + (["remove"] if private_parts(patch.attribute) else []):
                losses.setdefault((patch.module, patch.attribute, way), set()).add(feature.name)
    losses |= {(name.module, name.attribute, "remove"): set() for name in names.OPTIONAL}
    source = f"""
        from tests.compat import losses

        for loss, features in {losses!r}.items():
            if losses.applies(*loss):
                try:
                    in_fork(losses.suffer, *loss, features)
                    print("passed")
                except AssertionError as error:
                    print(error)
    """
    result = run_scenarios(source, timeout=400)
    outcomes = result.stdout.splitlines()
    assert set(outcomes) == {"passed"}, "\n".join([*(set(outcomes) - {"passed"}), result.stderr])
    assert len(outcomes) > 100


@pytest.mark.parametrize(
    ("stock", "works"),
    [
        (lambda item, block=True: (item, block), True),
        (lambda item, block=True, later=0, *, named=0: (item, block, later, named), True),
        (lambda *args, **kwargs: (args, kwargs), True),
        (lambda item: item, False),
        (lambda block, item: item, False),
        (lambda thing, block=True: thing, False),
    ],
)
def test_a_patch_is_applied_only_to_the_signature_that_it_knows(stock, works, monkeypatch):
    module = types.SimpleNamespace(first=stock, put=stock)
    monkeypatch.setitem(sys.modules, "patched", module)

    def replace(stock):
        return lambda item, block=True, *args, **kwargs: stock(item, block, *args, **kwargs)

    def replace_any(stock):
        return lambda *args, **kwargs: stock(*args, **kwargs)

    changes = [Patch("patched", "first", replace_any), Patch("patched", "put", replace)]
    installation = Installation([Feature("on trial", changes)])
    reason = probes.why_not("on trial")
    probes.report("on trial", None)
    assert reason == (None if works else "patched.put has another signature than expected")
    assert (module.first is not stock, module.put is not stock) == (works, works)
    installation.undo()
    assert module.first is module.put is stock
