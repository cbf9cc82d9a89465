"""The user's functions in a step, as far as a worker can tell, and the names that they go by.

No attribute of a user's object is read, since that may raise any error.
"""

import functools
import gc
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

UNKNOWN = "The task's function"
PANDAS_ON_SPARK, OPERATOR = "pyspark.pandas", "operator"
_LIBRARIES = ("pyspark", "spark_itask", "zc_serializer", "_spark_plugin", "_spark_itask_hook")
_MOST_VISITED, _LONGEST_COLLECTION = 10_000, 32


class Found(NamedTuple):
    name: str
    function: Any
    through: str = ""
    """What calls it: the name of a method of RDD, PANDAS_ON_SPARK or OPERATOR. Else empty."""

    @property
    def decorated(self) -> Any:
        """The Interruptible, if it is one or stands for one."""
        return _decorated(self.function)

    @property
    def calls_decorated(self) -> bool:
        if type(function := self.function) is not FunctionType:
            return False
        named = map(function.__globals__.get, function.__code__.co_names)
        return any(_decorated(_unbound(value)) for value in (*closure_of(function), *named))

    @property
    def code(self) -> CodeType | None:
        function = _unbound(self.decorated._function) if self.decorated else self.function
        return function.__code__ if type(function) is FunctionType else None


def of(udfs: Iterable[Any]) -> list[str]:
    return list(dict.fromkeys(own.name for own in in_udfs(udfs)))


def in_udfs(udfs: Iterable[Any]) -> list[Found]:
    """For each UDF, the user's functions that PySpark has wrapped in it, or else itself."""
    found = []
    for udf in map(_unbound, udfs):
        is_wrapper = type(udf) is FunctionType and _package(udf) == "pyspark"
        found += (within(udf) if is_wrapper else []) or [Found(_name(udf), udf)]
    return found


def within(command: Any) -> list[Found]:
    """The user's functions that PySpark's and the plugin's refer to."""
    found, waiting = [], [(command, "")]
    seen: set[int] = set()
    while waiting and len(seen) < _MOST_VISITED:
        value, through = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        package = _package(value)
        if _decorated(value) or (callable(value) and is_users(package)):
            if not issubclass(type(value), type):  # PySpark's closures also hold types of data
                found.append(Found(_name(value, with_line=True), value, through))
        else:
            through = _caller(value, through)
            waiting += [(part, through) for part in _parts(value, package)]
    return found


def at_fault(error: BaseException | None, found: list[Found]) -> list[Found]:
    """Of an RDD's pipelined functions, the one that was running. Without a traceback, all."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__ if error else None)]
    for frame in reversed(frames):  # each reads its records from the one before it
        if running := [own for own in found if own.code is frame.f_code]:
            return running[:1]
    others = [Found(own.f_code.co_name, None, OPERATOR) for own in frames if _is_users_frame(own)]
    return found if len(found) == 1 else others[:1] or found


def blamed(error: BaseException, found: list[Found]) -> str:
    return joined(at_fault(error, found))


def joined(found: list[Found], word: str = "or") -> str:
    return f" {word} ".join(dict.fromkeys(own.name for own in found)) or UNKNOWN


def _decorated(value: Any) -> Any:
    return getattr(value, "decorated", value) if hasattr(type(value), "_itask_decorated") else None


def _unbound(function: Any) -> Any:
    while type(function) in (functools.partial, MethodType):
        function = function.func if type(function) is functools.partial else function.__func__
    return function


def _name(function: Any, with_line: bool = False) -> str:
    kind = type(function)
    if with_line and kind is FunctionType and function.__name__ == "<lambda>":
        return f"<lambda at line {function.__code__.co_firstlineno}>"
    if kind is FunctionType or issubclass(kind, type) or _decorated(function):
        return str(function.__name__)
    return kind.__name__


def _module(value: Any) -> str:
    is_function = type(value) is FunctionType
    return str(value.__globals__.get("__name__") if is_function else type(value).__module__)


def _package(value: Any) -> str:
    return _module(value).partition(".")[0]


def is_users(module: str) -> bool:
    package = module.partition(".")[0]
    return package not in _LIBRARIES and package not in sys.stdlib_module_names


def _is_users_frame(frame: FrameType) -> bool:
    package, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
    standard = file.startswith((sysconfig.get_path("stdlib"), "<frozen"))
    return not (package.startswith(_LIBRARIES) or (standard and "site-packages" not in file))


def _caller(value: Any, outer: str) -> str:
    if _module(value).startswith(PANDAS_ON_SPARK):
        return PANDAS_ON_SPARK
    if type(value) is FunctionType and (method := re.match(r"RDD\w*\.(\w+)\.", value.__qualname__)):
        return method[1]
    is_ours = _package(_unbound(value)) in ("spark_itask", "zc_serializer")
    return OPERATOR if is_ours and not _decorated(_unbound(value)) else outer


def closure_of(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            yield cell.cell_contents


def _parts(value: Any, package: str) -> Iterable[Any]:
    kind = type(value)
    if kind is FunctionType:
        return closure_of(value) if package in _LIBRARIES else ()
    if kind is functools.partial:
        # The plugin passes the user's functions to its own as arguments.
        is_ours = _package(value.func) in _LIBRARIES and not _decorated(value.func)
        return (value.func, *value.args) if is_ours else [value.func]
    if kind is MethodType:
        return [value.__func__]
    if kind in (tuple, list, dict):
        return gc.get_referents(value) if len(value) <= _LONGEST_COLLECTION else ()
    return gc.get_referents(value) if package in _LIBRARIES else ()
