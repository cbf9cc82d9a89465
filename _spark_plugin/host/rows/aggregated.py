"""How the worker of each version of PySpark runs aggregate and window UDFs."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from _spark_plugin.host.eval_types import EvalType, Form
from _spark_plugin.host.features import CHECKED, Feature, Mismatch
from _spark_plugin.host.rows import grouped
from _spark_plugin.host.rows.grouped import variables, variables_under
from _spark_plugin.host.worker import Command

SMALL_AGGREGATES = Feature(
    "small aggregates",
    "aggregate and window UDFs are no faster than without it",
    {"serializers:read_int": ""},
    versions=CHECKED,
)


class Udf(NamedTuple):
    call: Callable[..., Any]
    """Takes every argument by position."""
    arguments: list[int]
    """The position of each one's column."""
    bounds: list[int]
    """Over a bounded window, the columns that say where each row's frame begins and ends."""


class AggregateSteps:
    """Stock's command, split into its parts as in `GroupedSteps`.

    A column is a pandas Series or an Arrow array.
    """

    udfs: list[Udf]
    to_columns: Callable[[Iterable[Any]], list[Any]]
    """Makes a group's Arrow batches into what the UDFs get, and holds no more than stock."""
    convert: Callable[[list[Any]], Any]
    """Makes a column from each UDF into the batch that the JVM expects."""
    convert_strictly: Callable[[list[Any]], Any]
    """The same, but it fails where that would round a value or fall back on a cast."""

    def __init__(self, command: Command, kind: EvalType) -> None:
        """Raises Mismatch."""
        self.in_pandas, self.is_window = kind.frames == "pandas", kind.form is Form.WINDOW
        self.returns_udt = False
        """Whether `convert` calls a user-defined type's `serialize`."""
        try:
            names = {**command.function.__globals__, **variables_under(command.function)}
            in_one_loop = "mapper" not in names  # 4.3, and 4.2 for Arrow
            if in_one_loop:
                self._read_loop(names)
            else:
                self._read_mapper(names, command.serializer)
        except (KeyError, AttributeError, ImportError, ValueError) as error:
            raise Mismatch(f"its aggregates differ: {error!r}") from None
        self.calls_all_first = in_one_loop and not self.is_window
        """Whether stock calls every UDF on a group before it converts any of their results."""
        self.repeats_by_argument = not in_one_loop
        """Over an unbounded window, stock repeats a result for each row. True if it counts those
        rows in the first argument after the call, which may have changed its length."""
        self.keeps_last_frame = in_one_loop
        """Whether stock still holds a bounded window's last frame while later UDFs run. If so,
        pandas 3 copies a column that one of them writes to. Otherwise that column is read-only."""

    def _read_loop(self, names: dict[str, Any]) -> None:
        self.udfs = []
        for i, (function, arguments, keywords, _) in enumerate(names["udfs"]):
            cut = 2 * (self.is_window and names["window_bound_types"][i] == "bounded")
            call, offsets = names["wrap_kwargs_support"](function, arguments[cut:], keywords)
            self.udfs.append(Udf(call, offsets, arguments[:cut]))
        import pyarrow as pa
        from pyspark.sql.conversion import ArrowBatchTransformer

        if not self.in_pandas:
            schema, labels = names["return_schema"], names["col_names"]
            self.to_columns = _concatenated
            self.convert = self.convert_strictly = lambda columns: (
                ArrowBatchTransformer.enforce_schema(
                    pa.RecordBatch.from_arrays(columns, labels), schema
                )
            )
            return
        conf = names["runner_conf"]
        self.to_columns = lambda batches: ArrowBatchTransformer.to_pandas(
            pa.Table.from_batches(list(batches)).combine_chunks(),
            timezone=conf.timezone,
            prefer_int_ext_dtype=conf.prefer_int_ext_dtype,
        )
        self._convert_to(
            names["output_schema"],
            conf.safecheck,
            timezone=conf.timezone,
            prefers_large_types=conf.use_large_var_types,
            assign_cols_by_name=conf.assign_cols_by_name,
            int_to_decimal_coercion_enabled=conf.int_to_decimal_coercion_enabled,
        )

    def _read_mapper(self, names: dict[str, Any], serializer: Any) -> None:
        self.udfs, types = [], []
        for offsets, function in names["udfs"]:
            outer = variables(function)
            inner = variables(wrapped := outer["wrapped"])
            cut = 2 * ("begin_index" in wrapped.__code__.co_varnames)
            call = inner["func" if "func" in inner else "f"]
            self.udfs.append(Udf(call, offsets[cut:], offsets[:cut]))
            types.append(outer["return_type" if "return_type" in outer else "arrow_return_type"])
        if not self.in_pandas:
            self._read_arrow_serializer(serializer, types)
        elif hasattr(serializer, "_create_batch"):
            self._read_older_pandas_serializer(serializer, types)
        else:
            self._read_pandas_serializer(serializer, types)

    def _read_pandas_serializer(self, serializer: Any, types: list[Any]) -> None:
        """PySpark 4.2, which converts each batch of a group as it comes."""
        import pandas as pd
        from pyspark.sql.conversion import ArrowBatchTransformer
        from pyspark.sql.types import StructField, StructType

        to_pandas = functools.partial(
            ArrowBatchTransformer.to_pandas,
            timezone=serializer._timezone,
            prefer_int_ext_dtype=serializer._prefer_int_ext_dtype,
        )
        self.to_columns = lambda batches: [
            pd.concat(pieces, ignore_index=True)
            for pieces in zip(*map(to_pandas, batches), strict=True)
        ]
        self._convert_to(
            StructType([StructField(f"_{i}", kind) for i, kind in enumerate(types)]),
            serializer._safecheck,
            timezone=serializer._timezone,
            prefers_large_types=serializer._prefers_large_types,
            assign_cols_by_name=serializer._assign_cols_by_name,
            int_to_decimal_coercion_enabled=serializer._int_to_decimal_coercion_enabled,
        )

    def _convert_to(self, schema: Any, safecheck: bool, **options: Any) -> None:
        from pyspark.sql.conversion import PandasToArrowConversion

        convert = functools.partial(PandasToArrowConversion.convert, schema=schema, **options)
        self.convert = functools.partial(convert, safecheck=safecheck, arrow_cast=True)
        self.convert_strictly = functools.partial(convert, safecheck=True, arrow_cast=False)
        self.returns_udt = grouped.has_udt(schema)

    def _read_older_pandas_serializer(self, serializer: Any, types: list[Any]) -> None:
        import pyarrow as pa

        to_series, strict = grouped.older_to_series(serializer), grouped.older_strict(serializer)
        self.to_columns = lambda batches: to_series(pa.Table.from_batches(list(batches)))
        self.convert = lambda own: serializer._create_batch(list(zip(own, types, strict=True)))
        self.convert_strictly = lambda own: strict._create_batch(list(zip(own, types, strict=True)))

    def _read_arrow_serializer(self, serializer: Any, types: list[Any]) -> None:
        """PySpark 4.1."""
        import pyarrow as pa

        create = functools.partial(serializer._create_array, arrow_cast=serializer._arrow_cast)
        labels = [f"_{i}" for i in range(len(types))]
        self.to_columns = _concatenated
        self.convert = self.convert_strictly = lambda columns: pa.RecordBatch.from_arrays(
            list(map(create, columns, types)), labels
        )

    def load_stream(self, stream: Any) -> Iterator[Iterator[Any]]:
        """Each group's Arrow batches. Finish a group before taking the next."""
        import pyarrow as pa

        if grouped.streams_groups():
            return grouped.read_groups(stream)
        return (iter([batch]) for batch in pa.ipc.open_stream(stream))

    dump_stream = staticmethod(grouped.write_batches)


def _concatenated(batches: Iterable[Any]) -> list[Any]:
    import pyarrow as pa

    if hasattr(pa, "concat_batches"):
        whole = pa.concat_batches(list(batches))
    else:
        structs = pa.concat_arrays([batch.to_struct_array() for batch in batches])
        whole = pa.RecordBatch.from_struct_array(structs)
    columns: list[Any] = whole.columns
    return columns
