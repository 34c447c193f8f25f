"""`python -m torchshare doctor`, `selftest` and `top`."""

import argparse
import sys


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m torchshare", description="Check an installation or a job."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="print the transport, versions, limits and the heap's use")
    selftest = commands.add_parser("selftest", help="send tensors between real processes and check them")
    selftest.add_argument("--cuda", action="store_true", help="check the GPU path instead")
    top = commands.add_parser("top", help="show who holds the shared memory of running jobs")
    top.add_argument("pid", nargs="?", type=int, metavar="PID", help="show only the heaps of this process")
    top.add_argument("--json", action="store_true", help="print one report as JSON")
    arguments = parser.parse_args()

    if arguments.command == "doctor":
        from ._commands.doctor import report

        print(report())
        return 0
    if arguments.command == "top":
        from ._commands import top as command

        return command.run(arguments.pid, arguments.json)
    if arguments.cuda:
        from ._commands.selftest.cuda import run
    else:
        from ._commands.selftest.cpu import run
    return run()


if __name__ == "__main__":
    sys.exit(main())
