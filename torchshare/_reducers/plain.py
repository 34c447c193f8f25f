from .._pickling.namespaces import has_name, lookup  # noqa: F401
