"""The example learns from its batches."""

import re
import sys

import pytest

from tests.support import ROOT, run_command


@pytest.mark.slow
def test_the_autoencoder_learns():
    output = run_command([sys.executable, ROOT / "examples/count_autoencoder.py"]).stdout
    first_loss, *_, loss = map(float, re.findall(r"loss ([\d.]+)", output))
    *_, accuracy, guessing = map(int, re.findall(r"(\d+)%", output))
    assert loss < first_loss and accuracy > guessing + 10
