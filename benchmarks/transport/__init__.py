"""The suites that time single messages: `messages`, `latency` and `overheads`.

`payloads.py` makes and checks the messages, `peers.py` shows how each peer is used, and `traffic.py` has the
producers and consumers that are timed.
"""
