"""Finds out, on the driver, whether a function may call a task of some kind.

It follows closures, objects, and the globals and imports that code names, also into modules that
workers import for themselves. A reference counts as a call. No code of the user's is run.
"""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from logging import Logger
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from pyspark import RDD, SparkContext

from spark_itask.spark.function_names import closure_of, is_users

IsTask = Callable[[Any], bool]
_Global = tuple[str, str]  # the names of a module and of a value in it
_DATA = {list, tuple, set, frozenset}
_LEADS_EVERYWHERE = ModuleType, FrameType, Logger, SparkContext, RDD


def may_call(function: Any, is_task: IsTask) -> Callable[[], bool] | None:
    """Gives the function that answers, or None if the answer is already no.

    What Spark pickles is searched now, so that the answer does not keep it alive. Imported modules
    are large, and are searched only when someone asks.
    """
    later: set[_Global] = set()
    if _search([function], is_task, later):
        return lambda: True
    if not later:
        return None
    return lambda: _search(
        [_names_of(sys.modules.get(module)).get(name) for module, name in later], is_task
    )


def _search(values: list[Any], is_task: IsTask, later: set[_Global] | None = None) -> bool:
    seen: set[int] = set()
    while values:
        named: list[Any] = []
        holders = []
        for value in filter(gc.is_tracked, values):
            if id(value) in seen:
                continue
            seen.add(id(value))
            if (kind := type(value)) not in _DATA and is_task(value):
                return True
            if kind is FunctionType:
                named += _parts(value, later)
            elif kind in _DATA or _may_hold_a_task(value):
                holders.append(value)
        values = named + gc.get_referents(*holders)
    return False


def _may_hold_a_task(value: Any) -> bool:
    if (kind := type(value)) is dict:
        return "__builtins__" not in value  # a module's globals count only where code names them
    if issubclass(kind, type):
        return is_users(str(vars(value).get("__module__")))
    return not issubclass(kind, _LEADS_EVERYWHERE)


def _parts(function: FunctionType, later: set[_Global] | None) -> Iterator[Any]:
    own = [*closure_of(function), *(function.__defaults__ or ())]
    yield from (*own, function.__kwdefaults__, vars(function))
    if not is_users(str(function.__globals__.get("__name__"))):
        return
    names = set(_names_in(function.__code__))
    modules = *own, *_imported(function, names)
    waiting = [function.__globals__, *filter(None, map(_names_of, modules))]
    seen: set[int] = set()
    while waiting:
        module = str((namespace := waiting.pop()).get("__name__"))
        if id(namespace) in seen or module.partition(".")[0] in sys.stdlib_module_names:
            continue
        seen.add(id(namespace))
        is_imported = module != "__main__" and namespace is _names_of(sys.modules.get(module))
        for name in names:
            if inner := _names_of(value := namespace.get(name)):
                waiting.append(inner)
            elif later is None or not is_imported:
                yield value
            elif value is not None:
                later.add((module, name))


def _names_in(code: CodeType) -> Iterator[str]:
    """Its globals, attributes and imports."""
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _names_in(constant)


def _imported(function: FunctionType, names: Iterable[str]) -> Iterator[Any]:
    """The loaded modules that an import statement in the function may mean, a relative one too."""
    package = str(function.__globals__.get("__package__"))
    for prefix in "", *accumulate(f"{part}." for part in package.split(".")):
        yield from (sys.modules.get(f"{prefix}{name}".rstrip(".")) for name in names)


def _names_of(value: Any) -> dict[str, Any]:
    """A module's globals, and nothing for other values. It does not load a lazy module."""
    is_module = issubclass(type(value), ModuleType)
    return ModuleType.__getattribute__(value, "__dict__") if is_module else {}
