"""Takes over a DataFrame's rows on the driver: `collect`, `df.rdd` and `createDataFrame`."""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pyspark.sql.types import StructType

from _spark_plugin import settings
from _spark_plugin.host.rows import creating, dataframes
from _spark_plugin.host.rows.row_types import Convert
from _spark_plugin.version import with_version_check
from zc_serializer.fallback import counter_of
from zc_serializer.image import extension
from zc_serializer.rows import converters, inference
from zc_serializer.spark.application import applications
from zc_serializer.spark.row_serializer import RowSerializer, counts_of

_METHODS = {
    "verify": converters.VERIFY,
    "to_tuple": converters.TO_TUPLE,
    "to_internal": converters.TO_INTERNAL,
}


def install() -> None:
    dataframes.install(functools.partial(_if_wanted, RowSerializer))
    creating.install(functools.partial(_if_wanted, _Creating))


def _if_wanted(make: Callable[[int], Any], session: Any) -> Any:
    if not (application := applications.get(session.sparkContext)):
        return None
    conf = {settings.ROWS: session.conf.get(settings.ROWS, "true")}
    if not settings.Settings.read(conf).rows:
        return None
    if extension.MISSING:
        application.counts.add({counter_of(extension.MISSING): 0})
    return make(application.counts.aid) if converters.is_available() else None


class _Creating:
    def __init__(self, accumulator: int) -> None:
        self._accumulator = accumulator

    def counter(self) -> Callable[[Iterable[Any]], Iterator[Any]]:
        return _Sent(_counter, self._accumulator)

    representatives = staticmethod(inference.representatives)

    def converter(self, method: str, data_type: Any, stock: Convert | None) -> Convert:
        if type(data_type) is StructType:  # whose fields PySpark renames after inferring them
            data_type = copy.copy(data_type)
            vars(data_type).pop("toInternal", None)
            data_type.fields, data_type.names = [*map(copy.copy, data_type)], data_type.names[:]
        return _Sent(_method, self._accumulator, method, data_type, stock)


class _Sent(functools.partial[Any]):
    """The function that `make(*args)` returns. It cannot be pickled, so a worker calls `make`."""

    _recipe: tuple[Any, ...]

    def __new__(cls, make: Callable[..., Any], *args: Any) -> "_Sent":
        own = super().__new__(cls, make(*args))
        own._recipe = make, *args
        return own

    def __reduce__(self) -> tuple[Any, ...]:
        return with_version_check(*self._recipe)


def _method(accumulator: int, name: str, data_type: Any, stock: Convert | None) -> Any:
    conversion = _METHODS[name]
    if not converters.is_available():
        return stock or conversion.stock(data_type, True)
    compiled = converters.compile_type(conversion, data_type, counts_of(accumulator), stock=stock)
    return getattr(compiled.converter(), name)


def _counter(accumulator: int) -> Callable[[Iterable[Any]], Iterator[Any]]:
    counts = counts_of(accumulator) if converters.is_available() else Counter()

    def counted(rows: Iterable[Any]) -> Iterator[Any]:
        count = 0
        for count, row in enumerate(rows, 1):  # noqa: B007
            yield row
        counts[converters.ROWS] += count

    return counted
