"""Finds out, on the driver, whether a function may call a task that is not pickled with it.

It follows closures, objects, and the globals and imports that code names, also into modules that
workers import for themselves. A reference counts as a call. No code of the user's is run, not even
a metaclass's, so classes are compared by identity and their attributes are read past any hook.
"""

import dis
import functools
import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from logging import Logger
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from pyspark import RDD, SparkContext

from _spark_plugin.host.unordered import Answer, always
from spark_itask.spark.function_names import closure_of, is_users

IsTask = Callable[[Any], bool]
_Global = tuple[str, str]  # the names of a module and of a value in it
_DATA = set(map(id, (list, tuple, set, frozenset)))
_LEADS_EVERYWHERE = ModuleType, FrameType, Logger, SparkContext, RDD
_FLAG_BITS = {dis.opmap["LOAD_GLOBAL"]: int(sys.version_info >= (3, 11)), dis.opmap["LOAD_NAME"]: 0}
"""The instructions that load a global, with the bits of their argument below the name's index."""


def may_call(function: Any, is_task: IsTask) -> Answer | None:
    """Gives the function that answers, or None if the answer is already no.

    What Spark pickles is searched now, so that the answer does not keep it alive. Imported modules
    are large, and are searched only when someone asks.
    """
    later: set[_Global] = set()
    if _search([function], is_task, set(), later):
        return always
    return _search_of(frozenset(later), is_task) if later else None


@functools.cache
def _search_of(names: frozenset[_Global], is_task: IsTask) -> Answer:
    return lambda seen: _search([_look_up(*name) for name in names], is_task, seen)


def _search(
    values: list[Any], is_task: IsTask, seen: set[int], later: set[_Global] | None = None
) -> bool:
    while values:
        named: list[Any] = []
        holders = []
        for value in filter(gc.is_tracked, values):
            if id(value) in seen:
                continue
            seen.add(id(value))
            if id(kind := type(value)) in _DATA:
                holders.append(value)
            elif is_task(value):
                return True
            elif kind is FunctionType:
                named += _parts(value, later)
            elif _is_searched_now(value, later):
                holders.append(value)
        values = named + gc.get_referents(*holders)
    return False


def _is_searched_now(value: Any, later: set[_Global] | None) -> bool:
    if (kind := type(value)) is dict:
        return "__builtins__" not in value  # a module's globals count only where code names them
    if not issubclass(kind, type):
        return not issubclass(kind, _LEADS_EVERYWHERE)
    attributes, name = (vars(type)[own].__get__(value) for own in ("__dict__", "__name__"))
    module = str(attributes.get("__module__"))
    # A class made by `exec` or `type` names a module that does not have it.
    if module == "__main__" or _look_up(module, name) is not value:
        return True
    if not is_users(module):
        return False
    if later is None:
        return True
    later.add((module, name))
    return False


def _parts(function: FunctionType, later: set[_Global] | None) -> Iterator[Any]:
    own = [*closure_of(function), *(function.__defaults__ or ())]
    yield from (*own, function.__kwdefaults__, vars(function))
    if not is_users(str(function.__globals__.get("__name__"))):
        return
    codes = list(_with_inner(function.__code__))
    names = {name for code in codes for name in code.co_names}  # globals, attributes and imports
    modules = filter(None, map(_names_of, (*own, *_imported(function, names))))
    waiting = [(namespace, names) for namespace in modules]
    waiting.append((function.__globals__, {name for code in codes for name in _globals_in(code)}))
    seen: set[int] = set()
    while waiting:
        namespace, wanted = waiting.pop()
        module = str(namespace.get("__name__"))
        if id(namespace) in seen or module.partition(".")[0] in sys.stdlib_module_names:
            continue
        if wanted is names:
            seen.add(id(namespace))
        is_imported = module != "__main__" and namespace is _names_of(sys.modules.get(module))
        for name in wanted:
            if inner := _names_of(value := namespace.get(name)):
                waiting.append((inner, names))
            elif later is None or not is_imported:
                yield value
            elif value is not None:
                later.add((module, name))


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _with_inner(constant)


def _globals_in(code: CodeType) -> Iterator[str]:
    """Not its attributes: `row.totals` is no use of a function named `totals`.

    With `dis.get_instructions`, a search through pandas would take seconds.
    """
    high = 0
    for operation, low in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        if operation in _FLAG_BITS:
            yield code.co_names[(high | low) >> _FLAG_BITS[operation]]
        high = (high | low) << 8 if operation == dis.EXTENDED_ARG else 0


def _imported(function: FunctionType, names: Iterable[str]) -> Iterator[Any]:
    """The loaded modules that an import statement in the function may mean, a relative one too."""
    package = str(function.__globals__.get("__package__"))
    for prefix in "", *accumulate(f"{part}." for part in package.split(".")):
        yield from (sys.modules.get(f"{prefix}{name}".rstrip(".")) for name in names)


def _look_up(module: str, name: str) -> Any:
    return _names_of(sys.modules.get(module)).get(name)


def _names_of(value: Any) -> dict[str, Any]:
    """A module's globals, and nothing for other values. It does not load a lazy module."""
    is_module = issubclass(type(value), ModuleType)
    return vars(ModuleType)["__dict__"].__get__(value) if is_module else {}
