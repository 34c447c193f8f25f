"""Nothing is patched for the fork server. `_training/context.py` starts it."""

FEATURES: list = []
