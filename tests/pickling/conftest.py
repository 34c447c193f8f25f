from tests.reducers.conftest import nothing_is_left_out  # noqa: F401
