"""Calls a function when a module is imported. Every Python start-up loads this file.

So it imports nothing that start-up has not.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any

_on_import: "dict[str, list[Callable[[Any], object]]]" = {}
_on_run: "dict[str, list[Callable[[], object]]]" = {}


def when_imported(name: str, call: "Callable[[Any], object]") -> None:
    """Calls `call(module)` now, or else when something has imported it."""
    if name in sys.modules:
        _call(call, sys.modules[name])
    else:
        _wait(_on_import, name, call)


def when_run(name: str, call: "Callable[[], object]") -> None:
    """Calls `call()` just before `python -m` runs the module."""
    _wait(_on_run, name, call)


def _wait(calls: "Any", name: str, call: "Any") -> None:
    calls.setdefault(name, []).append(call)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def _call(call: "Any", *args: "Any") -> None:
    """A fault of the plugin's must not fail someone else's import."""
    try:
        call(*args)
    except Exception as error:
        print(f"spark-itask stays off after an error of its own: {error!r}", file=sys.stderr)


class _Finder:
    """Lets the other finders find a module that is waited for, and wraps its loader."""

    @classmethod
    def find_spec(cls, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in _on_import and name not in _on_run:
            return None
        others = (f for f in sys.meta_path if f is not cls and hasattr(f, "find_spec"))
        spec = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Wraps a loader and leaves it unchanged, since all modules of pyspark.zip share one."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def get_code(self, name: str) -> "Any":
        for call in _on_run.pop(name, ()):
            _call(call)
        return self._loader.get_code(name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for call in _on_import.pop(module.__name__, ()):
            _call(call, module)
