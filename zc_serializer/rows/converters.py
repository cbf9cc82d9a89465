"""Compiles a type into a Converter. Each of its parts falls back on PySpark's own converter."""

import decimal
import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from pyspark.sql import types

from _spark_plugin.host.rows import row_types
from _spark_plugin.host.rows.row_types import Convert
from zc_serializer.fallback import Code, counter_of
from zc_serializer.image import extension

ROWS = "converted_rows"
_KINDS = {
    types.NullType: "VOID",
    types.BooleanType: "BOOLEAN",
    types.ByteType: "BYTE",
    types.ShortType: "SHORT",
    types.IntegerType: "INTEGER",
    types.LongType: "LONG",
    types.FloatType: "FLOAT",
    types.DoubleType: "DOUBLE",
    types.DecimalType: "DECIMAL",
    types.StringType: "STRING",
    types.BinaryType: "BINARY",
    types.DateType: "DATE",
    types.TimestampType: "TIMESTAMP",
    types.TimestampNTZType: "TIMESTAMP_NTZ",
    types.DayTimeIntervalType: "INTERVAL",
    types.ArrayType: "ARRAY",
    types.MapType: "MAP",
    types.StructType: "STRUCT",
}


def is_available() -> bool:
    """Whether this process can convert. From then on its Rows find their fields in C."""
    return not extension.MISSING and row_types.install(
        lambda row: extension.native.know_rows(row, decimal.Decimal)
    )


def kind_of(data_type: Any) -> str:
    kind = _KINDS.get(type(data_type), "OTHER")
    return kind if row_types.is_unedited(data_type) else "OTHER"


def parts_of(data_type: Any, kind: str) -> list[tuple[Any, bool]]:
    """The types in a container, and whether each may be null. Empty for any other kind."""
    if kind == "ARRAY":
        return [(data_type.elementType, data_type.containsNull)]
    if kind == "MAP":
        return [(data_type.keyType, False), (data_type.valueType, data_type.valueContainsNull)]
    return [(own.dataType, own.nullable) for own in data_type.fields] if kind == "STRUCT" else []


def reason_for(data_type: Any, kind: str) -> str:
    """The name of the counter for the values of this type that are left to PySpark."""
    name = type(data_type).__name__
    if kind == "OTHER":
        return counter_of(Code.ROW_TYPE.because(f"PySpark converts the values of a {name}."))
    near = ", or near a change of the clocks" * (kind == "TIMESTAMP")
    unusual = f"PySpark converted values of a {name} that were of an unusual class or size{near}."
    return counter_of(Code.ROW_VALUE.because(unusual))


class Conversion(NamedTuple):
    """What `compile_type` must know of PySpark's function for one of a Converter's methods."""

    stock: Callable[[Any, bool], Convert]
    """From a type, and whether it may be null, to PySpark's function for its values."""
    kind: Callable[[Any, str], str]
    """From a type and its `kind_of` to the kind to compile. KEEP leaves values as they are."""
    takes_null: Callable[[str, bool], bool]
    """From a kind, and whether it may be null, to whether the C accepts None without `stock`."""


def _if_needed(data_type: Any, kind: str) -> str:
    return kind if data_type.needConversion() else "KEEP"


def _if_known(kind: str, nullable: bool) -> bool:
    return kind != "OTHER"


FROM_INTERNAL = Conversion(lambda own, _: own.fromInternal, _if_needed, _if_known)
TO_INTERNAL = Conversion(lambda own, _: own.toInternal, _if_needed, _if_known)
TO_TUPLE = Conversion(
    lambda own, _: row_types.to_tuple(own),
    lambda own, kind: kind if row_types.needs_to_tuple(own) else "KEEP",
    lambda kind, _: (
        kind not in ("ARRAY", "MAP", "OTHER") or row_types.to_tuple_takes_null_collections()
    ),
)
VERIFY = Conversion(row_types.verifier, lambda _, kind: kind, lambda _, nullable: nullable)


class Compiled(NamedTuple):
    """The arguments of a Converter."""

    kind: int
    nullable: bool
    stock: Convert
    children: tuple[Any, ...]
    names: tuple[str, ...]

    def converter(self) -> Any:
        return extension.native.Converter(*self)


def compile_type(
    conversion: Conversion,
    data_type: Any,
    counts: Counter[str],
    nullable: bool = True,
    stock: Convert | None = None,
    children: list[Any] | None = None,
) -> Compiled:
    """A caller that has them passes `stock`, PySpark's converter of the whole type, and
    `children`, the Converters of its parts."""
    kind = conversion.kind(data_type, kind_of(data_type))
    if children is None:
        parts = parts_of(data_type, kind)
        children = [compile_type(conversion, own, counts, null).converter() for own, null in parts]
    reason = ""

    def left_to_stock(value: Any) -> Any:
        nonlocal stock, reason
        stock = stock or conversion.stock(data_type, nullable)
        reason = reason or reason_for(data_type, kind)
        counts[reason] += 1
        return stock(value)

    return Compiled(
        _number_of(kind),
        conversion.takes_null(kind, nullable),
        left_to_stock,
        tuple(children),
        tuple(data_type.names) if kind == "STRUCT" else (),
    )


@functools.cache
def _number_of(kind: str) -> int:
    return extension.native.ROW_KINDS.split().index(kind)
