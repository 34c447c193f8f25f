"""Ties tests to the rows of docs/troubleshooting.md."""

import re

from tests.support import ROOT

FOLLOWED = set()


def rows():
    """The first cell of each row."""
    text = (ROOT / "docs/troubleshooting.md").read_text()
    return re.findall(r"^\| (.*?) \|.*\n(?!\|-)", text, re.MULTILINE)


def follows(*texts):
    """Marks a test that follows the remedy of each row whose first cell has one of `texts`."""
    FOLLOWED.update(texts)
    return lambda test: test
