"""The heap as Python sees it: which heap this process uses, and how a storage becomes a block."""
