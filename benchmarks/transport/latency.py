"""The suite `latency`: how long one message takes to be answered, when nothing else is under way."""

from functools import partial

from ..cases import KIB, Case, Ratio, Settings
from .messages import OURS, TORCH
from .payloads import Dense
from .peers import installed
from .traffic import round_trips


def cases(settings: Settings) -> list[Case]:
    peers = [*OURS, *TORCH, *installed(["faster-fifo"])]
    trials = {peer: partial(round_trips, peer, Dense(4 * KIB), settings.seconds) for peer in peers}
    ratios = [Ratio(f"{ours} against stock torch", TORCH, ours) for ours in OURS]
    return [Case("round-trip", "Round trip of 4 KiB", trials, ratios)]
