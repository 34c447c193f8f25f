"""The private names of torch and CPython that each feature uses.

The targets of patches are not repeated here: `_patches/installation.py` checks each as it replaces it.
"""

from typing import NamedTuple


class Name(NamedTuple):
    """An attribute of a module, or of a class in it."""

    module: str
    attribute: str
    arguments: int | None = None  # If we call it: how many positional arguments we pass, counting `self`.

    def __str__(self) -> str:
        return f"{self.module}.{self.attribute}"


class Field(NamedTuple):
    """An attribute that the methods of a class give to its instances."""

    module: str
    owner: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.owner}.{self.name}"


NEEDS: dict[str, list[Name | Field]] = {}
