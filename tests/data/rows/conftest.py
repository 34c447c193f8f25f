from tests.sparse.kernels import kernels  # noqa: F401
