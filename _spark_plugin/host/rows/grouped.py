"""How each version of PySpark sends groups, and its steps for applyInPandas and applyInArrow."""

import copy
import functools
import inspect
import io
from collections.abc import Callable, Iterator
from typing import Any

from _spark_plugin.host.eval_types import EvalType
from _spark_plugin.host.features import CHECKED, Feature, Mismatch, at_least, module
from _spark_plugin.host.udfs import start_arrow_stream
from _spark_plugin.host.worker import Command

SMALL_GROUPS = Feature(
    "small groups", "small groups are no faster than without it", versions=CHECKED
)
AGGREGATES = Feature(
    "aggregates in batches",
    "a decorated aggregate's group must fit whole",
    {"serializers:read_int": "", "serializers:write_int": ""},
    versions=CHECKED,
)
# How many Arrow streams the JVM sends for a group. 0: one stream for all, with a batch a group.
_STREAMS = {
    "ArrowStreamPandasUDFSerializer": 0,
    "ArrowStreamGroupUDFSerializer": 0,
    "GroupPandasUDFSerializer": 1,
    "GroupArrowUDFSerializer": 1,
    "ArrowStreamGroupSerializer": 1,
    "CogroupUDFSerializer": 2,
    "CogroupPandasUDFSerializer": 2,
    "CogroupArrowUDFSerializer": 2,
    "ArrowStreamCoGroupSerializer": 2,
}


def streams_groups() -> bool:
    """Whether the JVM sends a large group in several batches."""
    return at_least(4, 1)


def read_groups(stream: Any) -> Iterator[Iterator[Any]]:
    """Each group's Arrow batches, if `streams_groups()`. Finish a group before taking the next."""
    from _spark_plugin.arrow_stream import read_batches

    read_int = module("serializers").read_int
    while read_int(stream):
        yield read_batches(stream)


def write_batches(batches: Iterator[Any], stream: Any) -> None:
    """Sends the JVM a step's output."""
    from pyspark.sql.pandas.serializers import ArrowStreamSerializer

    def announced() -> Iterator[Any]:
        started = False
        for batch in batches:
            if not started:
                start_arrow_stream(stream)
                started = True
            yield batch
            del batch

    ArrowStreamSerializer().dump_stream(announced(), stream)


def as_only_group(batch: Any) -> Any:
    """What the JVM would send if this batch were a task's whole input."""
    import pyarrow as pa

    write_int, stream = module("serializers").write_int, io.BytesIO()
    write_int(1, stream)
    with pa.ipc.new_stream(stream, batch.schema) as writer:
        writer.write_batch(batch)
    write_int(0, stream)
    stream.seek(0)
    return stream


class GroupedSteps:
    """Stock's grouped map, split into its parts: convert the input, call, convert the result.

    The parts and their settings are read from the closures of stock's command. This object is also
    the deserializer and the serializer of the new command, whose function works on Arrow batches.
    """

    to_series: Callable[[Any], list[Any]]
    """Converts each column of an Arrow table. Only `in_pandas`."""
    convert: Callable[[Any], list[Any]]
    """Checks a result, and makes it into the batches that the JVM expects."""
    convert_strictly: Callable[[Any], list[Any]]
    """The same, but it fails where that would round a value or fall back on a cast."""

    def __init__(self, command: Command, kind: EvalType) -> None:
        """Raises Mismatch."""
        self.in_pandas = kind.frames == "pandas"
        function, serializer = command.function, command.serializer
        try:
            names = {**function.__globals__, **variables_under(function)}
            self._streams = _STREAMS[type(serializer).__name__]
            self._read_call(names)
            if not self.in_pandas:
                self._read_arrow_steps(names)
            elif "runner_conf" in names:
                self._read_pandas_steps(names, serializer)
            else:
                self._read_older_pandas_steps(names, serializer)
        except (KeyError, AttributeError, ImportError) as error:
            raise Mismatch(f"its grouped maps differ: {error!r}") from None
        self.reading: tuple[list[Any], ...] = ()
        """Each side's batches of the group that is being read, where groups are streamed."""
        self.after_batch: Callable[[], None] = lambda: None
        """Is called when `reading` has grown."""
        self.in_struct = not self.in_pandas and self._streams < 2
        """Whether a batch's columns come as the fields of its one column."""

    def _read_call(self, names: dict[str, Any]) -> None:
        if "argspec" in names:
            self.call, self.arguments = names["f"], len(names["argspec"].args)
        else:
            self.call = names["cogrouped_udf" if self._streams == 2 else "grouped_udf"]
            self.arguments = names["num_udf_args"]
        self.sides: list[Any]
        """For each DataFrame, the positions of the key's columns and of those that the UDF gets."""
        if "parsed_offsets" in names:
            self.sides = names["parsed_offsets"]
        elif self._streams < 2:
            self.sides = [(names["key_offsets"], names["value_offsets"])]
        else:
            parts = ("key_offsets", "value_offsets") if self.in_pandas else ("key_cols", "val_cols")
            self.sides = [[names[f"{side}_{part}"] for part in parts] for side in ("left", "right")]
        self.returns_udt = self.in_pandas and has_udt(names["return_type"])

    def _read_pandas_steps(self, names: dict[str, Any], serializer: Any) -> None:
        """PySpark 4.2 and later."""
        from pyspark.sql.conversion import ArrowBatchTransformer, PandasToArrowConversion

        conf, return_type = names["runner_conf"], names["return_type"]
        verify, by_name = names["verify_pandas_result"], conf.assign_cols_by_name
        to_pandas = functools.partial(
            ArrowBatchTransformer.to_pandas,
            timezone=conf.timezone,
            prefer_int_ext_dtype=conf.prefer_int_ext_dtype,
        )
        from_pandas = functools.partial(
            PandasToArrowConversion.convert,
            schema=type(return_type)().add("_0", return_type),
            timezone=conf.timezone,
            prefers_large_types=getattr(
                serializer, "_prefers_large_types", conf.use_large_var_types
            ),
            assign_cols_by_name=by_name,
            int_to_decimal_coercion_enabled=conf.int_to_decimal_coercion_enabled,
        )

        def convert(safecheck: bool, arrow_cast: bool, result: Any) -> list[Any]:
            verify(result, return_type, by_name, truncate_return_schema=False)
            return [from_pandas([result], safecheck=safecheck, arrow_cast=arrow_cast)]

        self.to_series = (
            to_pandas if self._streams == 2 else lambda t: to_pandas(t.combine_chunks())
        )
        self.convert = functools.partial(convert, conf.safecheck, True)
        self.convert_strictly = functools.partial(convert, True, False)

    def _read_older_pandas_steps(self, names: dict[str, Any], serializer: Any) -> None:
        return_type, by_name = names["return_type"], names["_assign_cols_by_name"]
        verify = names["verify_pandas_result"]
        arrow_type = names.get("arrow_return_type") or names["to_arrow_type"](return_type)

        def convert(create_batch: Callable[[Any], Any], result: Any) -> list[Any]:
            verify(result, return_type, by_name, truncate_return_schema=False)
            return [create_batch([(result, arrow_type)])]

        self.to_series = older_to_series(serializer)
        self.convert = functools.partial(convert, serializer._create_batch)
        self.convert_strictly = functools.partial(convert, older_strict(serializer)._create_batch)

    def _read_arrow_steps(self, names: dict[str, Any]) -> None:
        import pyarrow as pa

        if "arrow_return_schema" in names:  # 4.3
            schema, by_name = names["arrow_return_schema"], names["runner_conf"].assign_cols_by_name
            verify, transformer = names["verify_return_type"], names["ArrowBatchTransformer"]
            enforce, wrap = transformer.enforce_schema, transformer.wrap_struct

            def convert(result: Any) -> list[Any]:
                verify(result, pa.Table)
                table = enforce(result, schema, arrow_cast=False, reorder_by_name=by_name)
                return list(map(wrap, table.to_batches()))
        else:
            expected = names["expected_cols_and_types"]
            verify = names.get("verify_arrow_table") or names["verify_arrow_result"]
            by_name, order = isinstance(expected, dict), list(expected)

            def wrap(batch: Any) -> Any:
                if by_name:
                    batch = pa.record_batch([batch.column(name) for name in order], order)
                return pa.record_batch([batch.to_struct_array()], ["_0"])

            def convert(result: Any) -> list[Any]:
                verify(result, by_name, expected)
                return list(map(wrap, result.to_batches()))

        self.convert = self.convert_strictly = convert

    def load_stream(self, stream: Any) -> Iterator[tuple[list[Any], ...]]:
        """For each group, each side's Arrow batches."""
        import pyarrow as pa
        from pyspark.serializers import read_int

        from _spark_plugin.arrow_stream import read_batches

        if not self._streams:
            # A generator's variable would keep a large group alive through its call.
            yield from map(lambda batch: ([batch],), pa.ipc.open_stream(stream))  # noqa: C417
            return
        while sides := read_int(stream):
            self.reading = tuple([[] for _ in range(sides)])
            for side in self.reading:
                for _ in map(side.append, read_batches(stream)):
                    self.after_batch()
            yield self.reading

    def dump_stream(self, batches: Iterator[Any], stream: Any) -> None:
        def flushed() -> Iterator[Any]:
            for batch in batches:
                yield batch
                # Joined results fill the buffer more slowly than stock's, which would delay `show`.
                stream.flush()

        write_batches(flushed(), stream)


def has_udt(data_type: Any) -> bool:
    return '"type":"udt"' in data_type.json()


def older_to_series(serializer: Any) -> Callable[[Any], list[Any]]:
    """Up to PySpark 4.1, the conversion of each column of an Arrow table."""
    to_pandas = serializer.arrow_to_pandas
    numbered = "idx" in inspect.signature(to_pandas).parameters  # 4.1
    return lambda table: [
        to_pandas(column, i) if numbered else to_pandas(column)
        for i, column in enumerate(table.itercolumns())
    ]


def older_strict(serializer: Any) -> Any:
    """Up to PySpark 4.1, a serializer that neither rounds nor falls back on a cast."""
    strict = copy.copy(serializer)
    strict._safecheck, strict._arrow_cast = True, False
    return strict


def variables(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def variables_under(function: Any) -> dict[str, Any]:
    """The variables of its closure, and of each of the worker's wrappers down to the UDF."""
    found = variables(function)
    for name in ("mapper", "f", "wrapped"):
        inner = found.get(name)
        if getattr(inner, "__globals__", None) is function.__globals__:
            return found | variables_under(inner)
    return found
