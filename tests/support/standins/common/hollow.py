"""Packages that SGLang imports and these runs never use."""

import importlib.machinery
import sys
import types


def refuser(module):
    """A module's `__getattr__`: every name imports, and raises when it is called."""

    def lookup(name):
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*args, **kwargs):
            raise NotImplementedError(f"{module}.{name} has no stand-in")

        return refuse

    return lookup


class _Anything(type):
    """Can be subclassed, called and asked for any attribute, as import-time code does."""

    def __call__(cls, *args, **kwargs):
        return None

    def __getattr__(cls, name):
        return anything(name)


def anything(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Anything(name, (), {})


class Finder:
    """Supplies the modules that `wanted` accepts, with `lookup(module)` as their `__getattr__`."""

    def __init__(self, wanted, lookup):
        self._wanted, self._lookup = wanted, lookup

    def find_spec(self, name, path=None, target=None):
        if self._wanted(name):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return types.ModuleType(spec.name)

    def exec_module(self, module):
        module.__getattr__ = self._lookup(module.__name__)


def hollow_out_kernel_submodules():
    # SGLang has a fallback of its own for scalar_type.
    def wanted(name):
        return name.startswith("sgl_kernel.") and name != "sgl_kernel.scalar_type"

    sys.meta_path.append(Finder(wanted, refuser))
