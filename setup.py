"""Builds in a new folder each time. The rest is in pyproject.toml.

setuptools would reuse build/, and ship the modules that an earlier version left there.
"""

from tempfile import TemporaryDirectory

from setuptools import setup

with TemporaryDirectory() as folder:
    setup(options={"build": {"build_base": folder}})
