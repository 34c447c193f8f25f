"""Each row of docs/troubleshooting.md has a test that follows its remedy."""

import importlib
import pkgutil

from .rows import FOLLOWED, rows


def test_each_row_has_a_test_and_each_test_a_row():
    for module in pkgutil.iter_modules(importlib.import_module(__package__).__path__):
        if module.name.startswith("test_"):
            importlib.import_module(f"{__package__}.{module.name}")
    assert [row for row in rows() if not any(text in row for text in FOLLOWED)] == []
    assert [text for text in FOLLOWED if not any(text in row for row in rows())] == []
