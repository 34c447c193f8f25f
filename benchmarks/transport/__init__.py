"""How fast tensors cross processes with torchshare, beside every other way: `python -m benchmarks.transport`.

Method
------
A *trial* measures one peer on one message, in processes forked for it alone from a *host* that has
imported torch. Only torchshare's trials import torchshare, after the fork, so each starts with an
empty heap. Ray cannot fork: its trials share a cluster, in a network namespace that has only loopback.

A *row* is a set of trials that are compared. They take turns, once a round and starting one further
on each round, so a drift of the machine reaches all alike. A cell is the median of its rounds, and a
target is a ratio of cells of one row. The 256 MiB rows of every peer and the memory suites have one
round unless `--rounds` asks for more. Ray's idle daemons run beside the other peers of its suites.

Every message is freshly made unless its row says otherwise, with a serial number in all its values.
The consumer gets tensors back, reads every page, and fails the trial on a wrong, lost or repeated
number. Making and checking are the same code for every peer, and are inside the timing; the `no-send`
column is their cost alone. A queue has a depth of four, every process has one torch thread,
and each timed trial warms up first. malloc keeps its defaults, so a producer pays for page faults
whenever glibc has given a freed tensor's memory back, as programs do.

Nothing is pinned to a core, except in the two suites that look for differences of 10 to 25%. Waking
another core can cost more than a small message, and varies by more than that. On one core the costs
of producer and consumer add up, so none of torchshare's is hidden.

Where things are
----------------
suites     the rows and their targets          payloads   making and checking messages
trial      what a trial is, and its outcome    peers      how each peer is used
runner     hosts, and the taking of turns      links      producers and consumer, over a channel
host       the process that runs trials        ray_link   the same over Ray
report     tables and JSON                     measures   throughput, latency and the cost of a send
plots      figures                             memory     peak memory and the heap's residency
"""
