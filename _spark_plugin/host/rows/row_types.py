"""PySpark's own converters of values, and its Row. Importing this imports no PySpark."""

import functools
from collections.abc import Callable
from typing import Any

from _spark_plugin.host.features import CHECKED, Feature, at_least, module

Convert = Callable[[Any], Any]

ROWS = Feature(
    "the converter of rows",
    "rows are converted as on stock",
    {
        "sql.types:_create_row": "__fields__",
        "sql.types:_create_row_inbound_converter": "",
        "sql.types:_parse_datatype_json_string": "",
        "sql.types:_make_type_verifier": "nullable",
        "sql.types:_create_converter": "_need_converter",
        "sql.types:StructType.toInternal": "names fields _needConversion",
        "sql.types:Row.__getattr__": "__fields__ index",
        "sql.types:Row.__getitem__": "__fields__ index",
    },
    versions=CHECKED,
)
PICKLED_SCHEMA = "pyspark.sql.types", "_parse_datatype_json_string"
PICKLED_ROW = "pyspark.sql.types", "_create_row_inbound_converter"
"""The JVM pickles a row as the call `PICKLED_ROW(PICKLED_SCHEMA(json))(*values)`."""


def install(accessors: Callable[[type], tuple[Any, Any]]) -> bool:
    """`accessors(Row)` gives Row's new `__getattribute__` and `__getitem__`. It runs twice."""

    def own(which: int, stock: Any) -> Any:
        return accessors(module("sql.types").Row)[which]

    names = "sql.types:Row.__getattribute__", "sql.types:Row.__getitem__"
    return ROWS.install({name: functools.partial(own, at) for at, name in enumerate(names)})


def parse(json: str) -> Any:
    return module("sql.types")._parse_datatype_json_string(json)


def is_unedited(data_type: Any) -> bool:
    """False if the user has changed the type, so that the C might not convert as it does.

    Users patch `fromInternal` and `toInternal`. They also edit a StructType's fields in place,
    which leaves its cached `names` and `_needConversion` out of date.
    """
    types = module("sql.types")
    fields = data_type.fields if type(data_type) is types.StructType else []
    methods = (
        getattr(own, name)
        for own in [data_type, *fields]
        for name in ("fromInternal", "toInternal")
    )
    if any(getattr(method, "__globals__", None) is not vars(types) for method in methods):
        return False
    return type(data_type) is not types.StructType or (
        data_type.names == [field.name for field in fields]
        and data_type._needConversion == [field.needConversion() for field in fields]
    )


def verifier(data_type: Any, nullable: bool) -> Convert:
    verify: Convert = module("sql.types")._make_type_verifier(data_type, nullable)
    return verify


def to_tuple(data_type: Any) -> Convert:
    """What createDataFrame applies before `toInternal`."""
    convert: Convert = module("sql.types")._create_converter(data_type)
    return convert


def needs_to_tuple(data_type: Any) -> bool:
    return bool(module("sql.types")._need_converter(data_type))


def to_tuple_takes_null_collections() -> bool:
    return at_least(4, 1)


def from_arrow(data_type: Any, binary_as_bytes: bool) -> Callable[[Any], list[Any]]:
    """Converts an Arrow column. From 4.1."""
    stock = module("sql.conversion").ArrowTableToRowsConversion
    convert = stock._create_converter(
        data_type, none_on_identity=True, binary_as_bytes=binary_as_bytes
    )
    listed = getattr(stock, "_to_pylist", lambda column: column.to_pylist())
    return (lambda column: [convert(value) for value in listed(column)]) if convert else listed


def for_arrow(data_type: Any, nullable: bool, int_to_decimal: bool) -> Convert | None:
    """Makes a value ready for `pyarrow.array`. None if all are ready as they are. From 4.1."""
    stock = module("sql.conversion").LocalDataToArrowConversion
    convert: Convert | None = stock._create_converter(
        data_type, nullable, none_on_identity=True, int_to_decimal_coercion_enabled=int_to_decimal
    )
    return convert
