"""What torchshare changes in torch and tqdm.

Each function that `_patches.py` names takes the stock attribute and returns its replacement.
"""
