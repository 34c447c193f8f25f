"""Runs the selftest's tensor checks with host_torch, which each process installs by importing this."""

import sys

from . import host_torch

host_torch.install()

if __name__ == "__main__":
    from torchshare._commands.selftest.cuda import driver_checks, run

    driver_checks.CHECKS.clear()
    sys.exit(run())
