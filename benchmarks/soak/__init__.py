"""Checksummed traffic while processes are killed at random: `python -m benchmarks.soak`.

A *chain* is a sender, a relay and a receiver. Each link has a channel of its own, since a process that is
killed inside `Queue.get` wedges a queue for its other readers. Several chains share one heap. At a random
moment a victim gets SIGKILL, often together with those that feed it. Its chain winds down, and a new chain
takes its place. With `--namespaces`, some processes have a PID namespace each, and so all the same pid.

Every process checks each message when it arrives, keeps some for a while, and checks those again before it
drops them. Serial numbers must arrive without a gap. Behind the victim every reader lives, so all that was
sent there must arrive. A message counts once for each link that it has crossed.
"""
