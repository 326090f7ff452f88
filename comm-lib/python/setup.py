"""Gives a wheel that includes the library a platform tag, which pyproject.toml cannot do."""

from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel


class WithLibrary(Distribution):
    def has_ext_modules(self) -> bool:
        return Path("commlib/libnccl.so").exists()


class ForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        # ctypes loads the library, so it depends on no Python's ABI.
        return "py3", "none", super().get_tag()[2]


setup(distclass=WithLibrary, cmdclass={"bdist_wheel": ForAnyPython})
