"""Helpers for forks, imports, OpenMP and descriptors. They know nothing of tensors or the heap."""
