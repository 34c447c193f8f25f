from ..._pickling.namespaces import global_names, main_globals  # noqa: F401
