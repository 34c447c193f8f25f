"""The commands of `python -m torchshare`."""
