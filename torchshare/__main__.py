"""`python -m torchshare doctor` and `python -m torchshare selftest`."""

import argparse
import sys


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m torchshare", description="Check this installation.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="print the transport, versions, limits and the heap's use")
    selftest = commands.add_parser("selftest", help="send tensors between real processes and check them")
    selftest.add_argument("--cuda", action="store_true", help="check the GPU path instead")
    arguments = parser.parse_args()

    if arguments.command == "doctor":
        from ._commands.doctor import report

        print(report())
        return 0
    if arguments.cuda:
        from ._commands.selftest.cuda import run
    else:
        from ._commands.selftest.cpu import run
    return run()


if __name__ == "__main__":
    sys.exit(main())
