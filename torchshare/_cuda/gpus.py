"""Names a GPU so that another process finds it, even if its CUDA_VISIBLE_DEVICES numbers the GPUs otherwise.

This asks torch and not the driver, so it also serves ROCm and installations without the extension.
"""

import functools

import torch

from . import driver

Name = tuple[str, int]  # The UUID, and the ordinal in the process that gave the name.


@functools.cache
def name_of(ordinal: int) -> Name:
    return _visible()[ordinal], ordinal


def device_of(name: Name) -> torch.device:
    """Return the device with the GPU's UUID here. If there is none, use the sender's ordinal, like torch."""
    driver.refuse_if_forked("receive a CUDA tensor")
    return _find(name)


@functools.cache
def _find(name: Name) -> torch.device:
    wanted, senders_ordinal = name
    matches = [ordinal for ordinal, uuid in enumerate(_visible()) if uuid == wanted]
    return torch.device("cuda", matches[0] if matches and senders_ordinal not in matches else senders_ordinal)


@functools.cache
def _visible() -> list[str]:
    torch.cuda.init()  # Before this call, torch counts the devices without asking the CUDA runtime.
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [str(getattr(properties, "uuid", "unknown")) for properties in found]
