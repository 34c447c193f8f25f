"""GPU memory: the allocations that torchshare makes, and how they and torch's own cross processes."""
