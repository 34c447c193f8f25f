"""Checksummed traffic while processes are killed at random: `python -m benchmarks.soak`.

A *chain* is a sender, a relay and a receiver. Each link has a channel of its own, since a process that is
killed inside `get` blocks a standard queue for its other readers. Several chains share one heap. At a random
moment a victim gets SIGKILL, often together with those that feed it. Its chain winds down, and a new chain
takes its place. With `--namespaces`, some processes have a PID namespace each, and so all the same pid.

Every process checks each message when it arrives, keeps some for a while, and checks those again before it
drops them. Serial numbers must arrive without a gap. Every reader after the victim stays alive, so all
that was sent to it must arrive. A message counts once for each link that it has crossed.

With `--queue`, two producers and two consumers share one bounded torchshare.Queue for the whole run. The
victim alone is replaced, and the next kill waits until messages have arrived again. No message may be torn,
repeated or out of order, and no more may be missing than the killed consumers had asked for. At the end the
queue must have all of its slots, and no block.

With `--latest`, two publishers and two readers share one torchshare.Latest in the same way. Each version must
be whole, and stay so for as long as a reader keeps it, although other readers write to theirs.

In every soak, some messages hold frozen data, each process begins by getting a `per_host` value, and all of
them publish to one Latest or read it. `top` reads the heap throughout. At the end the heap must be empty.
"""
