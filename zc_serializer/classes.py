"""The class sub-space: how instances of each class travel, and each class's pickle, made once."""

import collections
import datetime
import decimal
import enum
import io
import pickle
import types
from collections.abc import Callable
from functools import lru_cache
from typing import Any

# native/reduce.c has the same list.
PLAIN = 0  # through its __reduce__
FROZEN = 1  # the same, but records may share one
BUFFERED = 2  # the same, but its buffers may arrive mapped
GLOBAL = 3  # pickled on its own
NAMED = 4  # a named tuple that overrides nothing that pickle calls
ROW = 5

_FROZEN_BASES = (enum.Enum, datetime.tzinfo, types.ModuleType)
_FROZEN = {complex, range, datetime.time, datetime.timedelta, decimal.Decimal, types.CodeType}
_BY_NAME = {
    "fractions.Fraction": FROZEN,
    "uuid.UUID": FROZEN,
    "numpy.ndarray": BUFFERED,
    "pyarrow.lib.Buffer": BUFFERED,
    "pyarrow.lib.ResizableBuffer": BUFFERED,
    "pyspark.sql.types.Row": ROW,
}
_PICKLE_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs_ex__", "__iter__")
_PLAIN: Any = type(collections.namedtuple("Plain", "")())
_GLOBALS_MOST = 4096


class Classes:
    """One map task's. `cloudpickle` is the module that Spark pickles with."""

    def __init__(self, cloudpickle: Any) -> None:
        self._dumps = cloudpickle.dumps
        self._pickler = cloudpickle.CloudPickler(io.BytesIO(), 5)
        self._pickles: dict[int, tuple[Any, bytes]] = {}

    def classify(self, cls: type) -> tuple[int, Callable[[Any], Any] | None]:
        """The kind, and what Spark's pickler would call in place of `__reduce_ex__`."""
        if issubclass(cls, type):
            return GLOBAL, None
        if cls is types.FunctionType:
            return PLAIN, self._pickler.reducer_override
        reducer = self._pickler.dispatch_table.get(cls)
        if cls in _FROZEN or issubclass(cls, _FROZEN_BASES) or _is_numpy_constant(cls):
            return FROZEN, reducer
        if reducer:
            return PLAIN, reducer
        return NAMED if _is_plain_named_tuple(cls) else _BY_NAME.get(_name(cls), PLAIN), None

    def pickled(self, value: Any) -> bytes:
        if id(value) not in self._pickles:
            if len(self._pickles) == _GLOBALS_MOST:
                self._pickles.clear()
            self._pickles[id(value)] = value, self._dumps(value, 5)
        return self._pickles[id(value)][1]


def class_loader() -> Callable[[bytes], Any]:
    """One reduce task's `pickle.loads`, which loads each class once."""
    return lru_cache(_GLOBALS_MOST)(pickle.loads)


def _name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _is_numpy_constant(cls: type) -> bool:
    bases = {_name(base) for base in cls.__mro__}
    return bool(bases & {"numpy.dtype", "numpy.number", "numpy.bool", "numpy.bool_"})


def _is_plain_named_tuple(cls: Any) -> bool:
    """Whether filling in a new instance's items is all that unpickling it would do."""
    return (
        cls.__bases__ == (tuple,)
        and not cls.__dictoffset__
        and "_tuple_new" in getattr(cls.__new__, "__globals__", ())
        and _body(cls.__getnewargs__) == _body(_PLAIN.__getnewargs__)
        and all(getattr(cls, name, None) is getattr(_PLAIN, name, None) for name in _PICKLE_HOOKS)
    )


def _body(function: Any) -> Any:
    """A class that came by value has copies of its methods, so identity would not tell."""
    code = getattr(function, "__code__", None)
    return code and (code.co_code, code.co_filename, code.co_firstlineno)
