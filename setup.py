"""The one setting that depends on the interpreter. All others are in pyproject.toml."""

import sysconfig

from setuptools import setup

# A free-threaded Python has no stable ABI. The package installs there without its optional extension.
free_threaded = sysconfig.get_config_var("Py_GIL_DISABLED")
setup(options={} if free_threaded else {"bdist_wheel": {"py_limited_api": "cp311"}})
