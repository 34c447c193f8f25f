"""One copy of a table, a graph or a model for each host: within a torch.distributed job, or by name."""

from ._data.per_host import per_host

__all__ = ["per_host"]
