"""Gives `createDataFrame` and `toDF` other converters. Their steps and their plan stay stock's."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol

from pyspark import RDD
from pyspark.sql.types import StructType

from _spark_plugin.host.features import CHECKED, Feature, around
from _spark_plugin.host.rows.row_types import Convert

_SESSION = "sql.session:SparkSession"
FROM_PYTHON = Feature(
    "rows to a DataFrame",
    "createDataFrame converts rows as on stock",
    {
        f"{_SESSION}._create_dataframe": "_make_type_verifier _createFromRDD _schema",
        f"{_SESSION}._createFromRDD": "_create_converter toInternal",
        f"{_SESSION}._createFromLocal": "_create_converter _inferSchemaFromList",
        f"{_SESSION}._inferSchemaFromList": "data reduce _merge_type",
    },
    versions=CHECKED,
)


class Converters(Protocol):
    def converter(self, method: str, data_type: Any, stock: Convert | None) -> Convert:
        """`method` is verify, to_tuple or to_internal, and `stock` is PySpark's function for it.

        The result can be pickled, and is not affected by a later change to the type.
        """

    def counter(self) -> Callable[[Iterable[Any]], Iterator[Any]]: ...
    def representatives(self, rows: list[Any]) -> list[Any]:
        """Fewer rows, from which the same schema is inferred."""


_current: ContextVar[Converters | None] = ContextVar("converters", default=None)


def install(converters_of: Callable[[Any], Converters | None]) -> None:
    """`converters_of` takes a SparkSession, and returns None to leave its rows to PySpark."""

    def create(stock: Any, session: Any, data: Any, schema: Any, *args: Any, **kwargs: Any) -> Any:
        token = _current.set(own := converters_of(session))
        try:
            if not own:
                return stock(session, data, schema, *args, **kwargs)
            counted = own.counter()
            data = data.mapPartitions(counted) if isinstance(data, RDD) else counted(data)
            given = _converting(copy.copy(schema)) if type(schema) is StructType else schema
            frame = stock(session, data, given, *args, **kwargs)
        finally:
            _current.reset(token)
        if given is not schema:
            frame._schema = schema
        elif frame._schema is not schema:
            vars(frame._schema).pop("toInternal", None)
        return frame

    FROM_PYTHON.install(
        {
            f"{_SESSION}._create_dataframe": around(create),
            f"{_SESSION}._inferSchemaFromList": around(_infer),
            "sql.session:_make_type_verifier": around(_verifier),
            "sql.session:_create_converter": around(_to_tuple),
        }
    )


def _converting(struct: Any) -> Any:
    """Replaces this instance's `toInternal`, so it must not be a StructType that the user holds."""
    if (own := _current.get()) and "toInternal" not in vars(struct):
        struct.toInternal = own.converter("to_internal", struct, None)
    return struct


def _verifier(stock: Any, data_type: Any, *args: Any, **kwargs: Any) -> Any:
    verify, own = stock(data_type, *args, **kwargs), _current.get()
    return own.converter("verify", data_type, verify) if own else verify


def _to_tuple(stock: Any, struct: Any) -> Any:
    """Also the first place to see an inferred schema, so its `toInternal` is replaced here."""
    convert, own = stock(struct), _current.get()
    if not own or type(struct) is not StructType:
        return convert
    return own.converter("to_tuple", _converting(struct), convert)


def _infer(stock: Any, session: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
    own = _current.get()
    rows = own.representatives(data) if own and type(data) is list else data
    return stock(session, rows, *args, **kwargs)
