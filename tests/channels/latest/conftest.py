from tests.channels.queue.conftest import blocks, transport  # noqa: F401
