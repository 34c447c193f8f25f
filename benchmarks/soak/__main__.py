"""Send checksummed messages while killing processes. Exits with 1 on a wrong byte, loss, hang or leak."""

import argparse
import gc
import multiprocessing
import os
import random
import sys
import time
import warnings

import torch

import torchshare
from torchshare._commands import top

warnings.filterwarnings("ignore", message="Sparse ")

from . import namespaces, samples  # noqa: E402 - it makes sparse tensors
from .audience import Audience  # noqa: E402
from .chain import ROLES, Chain  # noqa: E402
from .commons import Commons  # noqa: E402
from .crowd import Crowd  # noqa: E402
from .processes import Failure, wait_for_the_dead  # noqa: E402
from .watcher import Watcher  # noqa: E402

MIB = 1 << 20


def soak(arguments: argparse.Namespace) -> tuple[int, int]:
    rng = random.Random(arguments.seed)
    watcher, commons = Watcher(rng), Commons()
    # Every child inherits these, and dies holding them.
    witnesses = [samples.make(serial, rng) for serial in range(200)]
    torchshare.share([tensor.detach() for sample in witnesses for tensor in sample.tensors])
    gc.freeze()  # a collection in a child would otherwise copy every page that holds an object of torch
    counts = (soak_group if arguments.group else soak_chains)(arguments, commons, rng)
    print(f"{commons.latest.version:,} versions were published, and top has looked {watcher.end():,} times")
    commons.clear()
    for sample in witnesses:
        sample.verify()
    return counts


def soak_group(arguments: argparse.Namespace, commons: Commons, rng: random.Random) -> tuple[int, int]:
    group, kills, at_last_kill = arguments.group(commons, rng, arguments.namespaces), 0, 0
    while kills < arguments.kills or group.messages < arguments.messages:
        time.sleep(rng.uniform(0, 0.002))
        group.check_running()
        if kills < arguments.kills and group.messages >= at_last_kill + arguments.messages / arguments.kills:
            at_last_kill, kills = group.messages, kills + 1
            group.replace_one()
            if rng.random() < 0.01:
                torchshare.trim()
    group.end()
    return group.messages, kills


def soak_chains(arguments: argparse.Namespace, commons: Commons, rng: random.Random) -> tuple[int, int]:
    chains = [Chain(commons, rng, arguments.namespaces) for _ in range(arguments.chains)]
    ended = kills = 0

    def messages() -> int:
        return ended + sum(chain.messages for chain in chains)

    while kills < arguments.kills or messages() < arguments.messages:
        time.sleep(rng.uniform(0, 0.01))
        for chain in chains:
            chain.check_running()
        if kills < arguments.kills and messages() >= (kills + 1) * arguments.messages / arguments.kills:
            chain = chains.pop(rng.randrange(len(chains)))
            alone = rng.random() < 0.2 or arguments.kills - kills < len(ROLES)
            kills += chain.end(victim=rng.randrange(len(ROLES)), alone=alone)
            ended += chain.messages
            if rng.random() < 0.05:
                torchshare.trim()
            chains.append(Chain(commons, rng, arguments.namespaces))
            if sys.stderr.isatty():
                print(f"{messages():,} messages, {kills:,} kills", end="\r", file=sys.stderr)
    for chain in chains:
        chain.end(victim=None)
    return messages(), kills


def check_nothing_is_left() -> None:
    gc.unfreeze()
    gc.collect()
    wait_for_the_dead()
    torchshare.trim()
    stats = torchshare.stats()
    print(f"left: {stats.blocks} blocks, {stats.tickets} tickets, {stats.resident_bytes >> 10} KiB resident")
    if stats.blocks or stats.tickets or stats.used_bytes or stats.resident_bytes > MIB + stats.idle_bytes:
        raise Failure(f"memory has leaked: {stats}")
    [heap] = top.reports(os.getpid())
    if stats.members > 1 or heap["channels"]:
        raise Failure(f"{stats.members - 1} dead members are left, and these channels: {heap['channels']}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--messages", type=int, default=1_000_000, help="at least this many")
    parser.add_argument("--kills", type=int, default=1000)
    ways = parser.add_mutually_exclusive_group()
    for option, group, name in ("--queue", Crowd, "Queue"), ("--latest", Audience, "Latest"):
        text = f"use one torchshare.{name} in place of the chains"
        ways.add_argument(option, action="store_const", dest="group", const=group, help=text)
    parser.add_argument("--chains", type=int, default=3, help="how many run at once")
    parser.add_argument(
        "--namespaces",
        type=float,
        nargs="?",
        default=0.0,
        const=0.5,
        metavar="SHARE",
        help="give this share of the processes (0.5 if none is given) a PID namespace each; needs root",
    )
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.chains < 1:
        parser.error("--chains must be at least 1")
    if not 0 <= arguments.namespaces <= 1:
        parser.error("--namespaces must be between 0 and 1")
    if arguments.namespaces and not namespaces.are_allowed():
        parser.error("--namespaces needs the right to make PID namespaces (CAP_SYS_ADMIN): run as root")
    if torchshare.stats().transport != "heap":
        parser.error("the heap is not in use: `python -m torchshare doctor` says why")

    torch.set_num_threads(1)
    start = time.monotonic()
    try:
        messages, kills = soak(arguments)
        print(f"{messages:,} messages and {kills:,} kills in {time.monotonic() - start:.0f} s")
        check_nothing_is_left()
    except Failure as failure:
        print(f"FAILED: {failure}")
        return 1
    finally:
        for child in multiprocessing.active_children():
            child.kill()  # the first process of a namespace ignores the SIGTERM that it would get at exit
    print("ok: no wrong byte, lost message, mixed version, hang or leak")
    return 0


if __name__ == "__main__":
    sys.exit(main())
