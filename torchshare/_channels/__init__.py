"""What torchshare does to multiprocessing's channels. sending.py opens with the way of a message.

A function that `_patches/channels.py` names takes the stock attribute and returns its replacement.
"""
