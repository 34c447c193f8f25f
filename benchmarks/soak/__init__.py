"""Checksummed traffic while processes are killed at random: `python -m benchmarks.soak`.

A *chain* is a sender, a relay and a receiver. Each link has a channel of its own, since a process that is
killed inside `Queue.get` wedges a queue for its other readers. Several chains share one heap. One process
at a time gets SIGKILL at a random moment, its chain winds down, and a new chain takes its place. With
`--namespaces`, some of the processes run in PID namespaces of their own, where they all have the same pid.

Every process checks each message when it arrives, keeps some for a while, and checks those again before it
drops them. Serial numbers must arrive without a gap. Behind the victim every reader lives, so all that was
sent there must arrive. A message counts once for each link that it has crossed.
"""
