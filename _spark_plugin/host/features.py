"""The gate through which every change to PySpark is installed, undone and reported.

A name is written `module:path`, such as `rdd:RDD.partitionBy`. The module is one of PySpark's, and
is found in `pyspark.core` too, where 4.0 moved some.
"""

import functools
import importlib
import inspect
import os
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from _spark_plugin.errors import PluginWarning

Wrap = Callable[[Any], Any]
"""Takes what PySpark has under a name, and gives what takes its place."""

CHECKED = ("3.5", "4.0", "4.1", "4.2", "4.3")
"""The minors that this folder has been read against.

Code that repeats what PySpark does to a value, a batch or a socket is off on any other. A later
version may do something else under the same names, so `needs` cannot prove that it fits.
"""

_MOVED = {"broadcast", "context", "rdd"}
_lock = threading.RLock()
_warned: set[str] = set()


class Mismatch(Exception):
    """Says how this PySpark is not what a feature was written for."""


def version() -> str:
    """PySpark's, such as 4.1."""
    return ".".join(module("version").__version__.split(".")[:2])


def at_least(major: int, minor: int) -> bool:
    """Compares numbers, since as text 4.10 comes before 4.2."""
    return tuple(map(int, version().split("."))) >= (major, minor)


def module(name: str) -> Any:
    moved = name in _MOVED and not version().startswith("3.")
    full = f"pyspark.core.{name}" if moved else f"pyspark.{name}"
    main = sys.modules.get("__main__")
    if getattr(getattr(main, "__spec__", None), "name", None) == full:
        return main
    return sys.modules.get(full) or importlib.import_module(full)


def locate(name: str) -> tuple[Any, str]:
    """The module or class that has a name, and its attribute. Raises Mismatch."""
    where, path = name.split(":")
    *owners, attribute = path.split(".")
    try:
        owner = module(where)
        for step in owners:
            owner = getattr(owner, step)
        getattr(owner, attribute)
    except (ImportError, AttributeError):
        raise Mismatch(f"{where}.{path} is missing") from None
    return owner, attribute


def around(replacement: Callable[..., Any]) -> Wrap:
    """Puts `replacement(stock, ...)` in place of a function or a method."""

    def wrap(stock: Any) -> Any:
        @functools.wraps(stock)
        def function(*args: Any, **kwargs: Any) -> Any:
            return replacement(stock, *args, **kwargs)

        return function

    return wrap


def _require(name: str, used: str) -> None:
    found = getattr(*locate(name))
    function = getattr(found, "fget", None) or getattr(found, "func", found)  # of a property
    code = getattr(inspect.unwrap(function), "__code__", None)
    names = {*code.co_names, *code.co_varnames} if code else set()
    if missing := sorted(set(used.split()) - names):
        raise Mismatch(f"{name.partition(':')[2]} has no {missing[0]}")


def require_parameters(functions: dict[str, str]) -> None:
    """A Feature's `check` for the functions whose replacements spell out their parameters."""
    for name, parameters in functions.items():
        if list(inspect.signature(getattr(*locate(name))).parameters) != parameters.split():
            raise Mismatch(f"{name.partition(':')[2]} has other parameters")


def _subject(why: str) -> str:
    """The PySpark name in a mismatch. Features that fail on the same name share one warning."""
    return why.partition(" has no ")[0]


@dataclass(eq=False)
class Feature:
    name: str
    otherwise: str
    """What happens while it is off."""
    needs: Mapping[str, str] = field(default_factory=dict)
    """Each name that it uses, with the attributes and variables that the code there must have."""
    versions: Collection[str] = ()
    """The only ones that it fits, where names cannot prove that."""
    check: Callable[[], None] = lambda: None
    """Raises Mismatch for what `needs` cannot say."""

    def __post_init__(self) -> None:
        self._on: bool | None = None
        self._why_off = ""
        self._replaced: list[tuple[Any, str, Any]] = []

    @property
    def is_on(self) -> bool:
        return bool(self._on)

    @property
    def is_refused(self) -> bool:
        return self._on is False

    def mismatch(self, wrapped: Iterable[str] = ()) -> str:
        """Why it is off on this PySpark, or would be. Empty if it fits."""
        if self._on is not None:
            return self._why_off
        try:
            if self.versions and version() not in self.versions:
                raise Mismatch(f"it was checked only against {', '.join(self.versions)}")
            for name, used in (dict.fromkeys(wrapped, "") | dict(self.needs)).items():
                _require(name, used)
            self.check()
        except Mismatch as mismatch:
            return str(mismatch)
        except Exception as error:
            return repr(error)
        return ""

    def install(self, wraps: Mapping[str, Wrap] | None = None, quiet: bool = False) -> bool:
        """Whether it is on. The first call decides, and replaces either all of `wraps` or none.

        `quiet` is for a feature that is installed before anyone has asked for the plugin.
        """
        if self._on is not None:
            return self._on
        with _lock:
            if self._on is None:
                if why := self.mismatch(wraps or ()):
                    self.refuse(why, quiet)
                    return False
                for name, wrap in (wraps or {}).items():
                    owner, attribute = locate(name)
                    self._replaced.append((owner, attribute, stock := getattr(owner, attribute)))
                    setattr(owner, attribute, wrap(stock))
                self._on = True
            return bool(self._on)

    def refuse(self, why: str, quiet: bool = False) -> None:
        """Switches it off for this process, with one warning."""
        with _lock:
            if self.is_refused:
                return
            self.undo()
            self._on, self._why_off = False, why
        if not (quiet or _subject(why) in _warned):
            _warned.add(_subject(why))
            warnings.warn(
                f"spark-itask does not know PySpark {module('version').__version__} ({why}), so "
                f"{self.otherwise}. It is made for PySpark 3.5 and 4.0 to 4.3, and "
                "`spark-itask doctor` lists what is off.",
                PluginWarning,
                stacklevel=3,
            )

    def undo(self) -> None:
        """Puts PySpark's own names back. The next `install` decides again."""
        with _lock:
            while self._replaced:
                setattr(*self._replaced.pop())
            _warned.discard(_subject(self._why_off))
            self._on, self._why_off = None, ""


def every() -> list[Feature]:
    """All that this folder declares."""
    import pkgutil

    modules = pkgutil.walk_packages([os.path.dirname(__file__)], f"{__package__}.")
    values = (vars(importlib.import_module(own.name)).values() for own in modules)
    return list(dict.fromkeys(own for some in values for own in some if isinstance(own, Feature)))
