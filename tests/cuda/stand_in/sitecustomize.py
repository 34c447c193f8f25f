"""Installs kernels.py in every Python process that run.py leads to, just after that process imports torch."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path


def _install_kernels():
    spec = importlib.util.spec_from_file_location("stand_in_kernels", Path(__file__).with_name("kernels.py"))
    kernels = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(kernels)
    kernels.install()


class _AfterTorch:
    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), _install_kernels())
        return spec


sys.meta_path.insert(0, _AfterTorch())
