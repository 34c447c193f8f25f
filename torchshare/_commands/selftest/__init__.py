"""What `python -m torchshare selftest` runs."""
