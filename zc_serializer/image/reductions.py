"""Keeps what a user's `__reduce__` or `__getstate__` gave, since a second call may not be safe.

The C loop may give a record up after some of its hooks have run. The pickler that takes the record
over gets their results from here.
"""

import io
import types
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from operator import methodcaller
from typing import Any, NoReturn

from _spark_plugin.stored_group import StoredGroup

Reducer = Callable[[Any], Any]
_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs_ex__", "__getnewargs__")


@dataclass(eq=False)
class Raising:
    """Raises the error when it is pickled, so that Spark's pickler reports it in its own words."""

    error: BaseException

    def __reduce__(self) -> NoReturn:
        raise self.error


class Reductions:
    def __init__(self) -> None:
        self.latest: list[tuple[Any, Any]] = []
        """Objects of the record that is being copied, with their results. The C loop empties it."""
        self._kept: defaultdict[int, dict[int, tuple[Any, Any]]] = defaultdict(dict)

    def recording(self, cls: type, reducer: Reducer | None) -> Reducer | None:
        """What to call in place of `reducer`, where None stands for `__reduce_ex__`."""
        hooks = reducer, *(getattr(cls, name, None) for name in _HOOKS)
        if issubclass(cls, StoredGroup) or types.FunctionType not in map(type, hooks):
            return reducer
        hook, latest = reducer or methodcaller("__reduce_ex__", 5), self.latest

        def reduce(value: Any) -> Any:
            try:
                result = hook(value)
            except Exception as error:
                latest.append((value, Raising(error)))
                raise
            latest.append((value, result))
            if type(result) is tuple and any(items is not None for items in result[3:5]):
                raise LookupError  # gives the record up now, since its items can be read only once
            return result

        return reduce

    def keep(self, segment: int) -> None:
        """The latest record has been given up, and waits in this reducer's segment."""
        self._kept[segment].update((id(entry[0]), entry) for entry in self.latest)
        self.latest.clear()

    def pickler(self, segment: int, stock: Any) -> Any:
        """The class of pickler for the records that wait in the segment."""
        if not (kept := self._kept.pop(segment, None)):
            return stock
        stock_override = getattr(stock, "reducer_override", lambda *_: NotImplemented)

        def reducer_override(pickler: Any, value: Any) -> Any:
            if id(value) not in kept:
                return stock_override(pickler, value)
            _, result = kept.pop(id(value))
            return result.__reduce__() if type(result) is Raising else result

        return type("Pickler", (stock,), {"reducer_override": reducer_override})


def dumps(pickler: Any, records: Any, spark_dumps: Callable[[Any], bytes], **options: Any) -> bytes:
    """Raises what `spark_dumps` would."""
    try:
        pickler(file := io.BytesIO(), 5, **options).dump(records)
    except MemoryError:
        raise
    except Exception as error:
        spark_dumps(Raising(error))
        raise
    return file.getvalue()
