"""Two torchrun nodes on this machine: in network namespaces where it allows them, else on loopback.

The namespaces have no names, and are joined only to each other, so they end with their processes.
"""

import contextlib
import shutil
import socket
import subprocess
import sys
from typing import NamedTuple

from .support import WAIT_S, program

ADDRESSES = ("10.0.0.1", "10.0.0.2")
HOLD = ["sh", "-c", "echo ready; exec cat"]


class Network(NamedTuple):
    prefixes: list[list[str]]  # commands that run a program on each node
    interface: str
    address: str
    port: int


def _enter(holder):
    return ["nsenter", "--preserve-credentials", "-U", "-n", "-t", str(holder.pid)]


def _namespaces(stack):
    holders = []
    for _ in ADDRESSES:
        command = [*_enter(holders[0]), "unshare", "-n"] if holders else ["unshare", "-r", "-n"]
        holders.append(stack.enter_context(program([*command, *HOLD], stdin=subprocess.PIPE)))
        if holders[-1].stdout.readline() != "ready\n":
            return None
    scripts = [f"ip addr add {a}/24 dev wire && ip link set wire up && ip link set lo up" for a in ADDRESSES]
    scripts[0] = f"ip link add wire type veth peer name wire netns {holders[1].pid} && {scripts[0]}"
    for holder, script in zip(holders, scripts, strict=True):
        if subprocess.run([*_enter(holder), "sh", "-c", script], timeout=WAIT_S).returncode:
            return None
    return Network([_enter(holder) for holder in holders], "wire", ADDRESSES[0], 29500)


def _loopback():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return Network([[], []], "lo", *probe.getsockname())


@contextlib.contextmanager
def two_nodes(script, ranks=(1, 1)):
    """Run `script` under torchrun, with `ranks` processes on each node, and give the two launchers."""
    with contextlib.ExitStack() as stack:
        has_tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
        network = (has_tools and _namespaces(stack)) or _loopback()
        launchers = []
        for node, prefix in enumerate(network.prefixes):
            command = [*prefix, sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
            command += [f"--node-rank={node}", f"--nproc-per-node={ranks[node]}"]
            command += [f"--master-addr={network.address}", f"--master-port={network.port}", *script]
            variables = {"GLOO_SOCKET_IFNAME": network.interface, "OMP_NUM_THREADS": "1"}
            launchers.append(stack.enter_context(program(command, variables)))
        yield launchers
