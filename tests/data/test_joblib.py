"""The joblib backend. Its workers each import torch, so the checks share one program."""

import sys

from ..support import ROOT, run_command, run_script

PROGRAM = ROOT / "tests/data/joblib_program.py"


def test_the_backend_in_a_program_that_imports_joblib_first(tmp_path):
    result = run_command([sys.executable, PROGRAM], cwd=tmp_path, timeout=170)
    assert len(result.stdout.split()) == PROGRAM.read_text().count("@check")
    assert "Traceback" not in result.stderr and "Warning: resource_tracker" not in result.stderr


def test_torchshare_does_not_import_joblib_and_is_known_to_it_later():
    run_script("""
        import sys, torchshare
        assert "joblib" not in sys.modules
        import joblib
        with joblib.parallel_config("torchshare", n_jobs=3):
            assert joblib.effective_n_jobs(None) == 3
    """)
