"""The version, apart from `__init__.py` so that reading it does not depend on the Python API."""

__version__ = "0.2.0"
