"""Lets a package be imported again after a passing failure, such as a lack of descriptors.

Python then forgets the package but keeps the submodules that it had loaded, and never attaches
those to the next copy of the package. Many packages, such as asyncio, cannot work without that,
so one failure would last as long as the process.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


def mend_failed_imports() -> None:
    if not any(isinstance(finder, _SecondTries) for finder in sys.meta_path):
        sys.meta_path.insert(0, _SecondTries())


class _SecondTries:
    """Leaves a module's first import to the other finders."""

    def __init__(self) -> None:
        self._tried: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._tried or name in sys.modules:
            self._tried.add(name)
            return None
        spec = PathFinder.find_spec(name, path) if _loaded_below(name) else None
        if spec and spec.origin and spec.origin.endswith("__init__.py"):
            vars(spec.loader)["create_module"] = _with_submodules
            return spec
        return None


def _with_submodules(spec: ModuleSpec) -> ModuleType:
    package = ModuleType(spec.name)
    for name, module in _loaded_below(spec.name).items():
        parent, _, child = name.rpartition(".")
        if parent == spec.name:
            setattr(package, child, module)
        # One that imported the package itself still has the unfinished copy.
        for key, value in [*vars(module).items()]:
            if type(value) is ModuleType and value.__name__ == spec.name:
                setattr(module, key, package)
    return package


def _loaded_below(package: str) -> dict[str, ModuleType]:
    prefix, loaded = f"{package}.", sys.modules.copy().items()
    return {n: m for n, m in loaded if n.startswith(prefix) and isinstance(m, ModuleType)}
