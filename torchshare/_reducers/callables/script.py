from ..._pickling.script import MAIN  # noqa: F401
