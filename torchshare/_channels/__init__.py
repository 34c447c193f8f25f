"""What torchshare does to multiprocessing's channels. sending.py states how a message is sent.

`_patches/channels.py` names functions of this folder. Each takes the stock attribute and returns the
replacement for it.
"""
