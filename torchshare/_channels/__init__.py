"""What torchshare adds to multiprocessing's channels: which one a message is on, and how it fails.

Each function that `_patches.py` names takes the stock attribute and returns its replacement, which calls
the stock one. So the standard library still does the locking, framing and writing.
"""
