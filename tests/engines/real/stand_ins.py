"""Let an engine's own source be imported without the GPU libraries that it depends on."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from unittest.mock import MagicMock


class _Anything(type):
    def __call__(cls, *args, **kwargs):
        return MagicMock()

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return MagicMock()

    def __getitem__(cls, _):
        return cls


class _Module(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(name, (), {}) if name[0].isupper() else MagicMock()


class _Finder(MetaPathFinder, Loader):
    def __init__(self, packages):
        self.packages = packages

    def find_spec(self, name, path, target=None):
        if any(name == each or name.startswith(f"{each}.") for each in self.packages):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Module(spec.name)

    def exec_module(self, module):
        pass


def stand_in_for(*packages):
    sys.meta_path.insert(0, _Finder(packages))
