"""Gives Arrow-optimized `udf`s and UDTFs other converters, in the worker.

Up to 4.0, and with the legacy setting, their values pass through pandas and take on its coercions.
Those steps are left to stock.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from _spark_plugin.host import udfs, worker
from _spark_plugin.host.eval_types import EvalType
from _spark_plugin.host.features import CHECKED, Feature, around, at_least, module
from _spark_plugin.host.rows import row_types
from _spark_plugin.host.rows.grouped import variables
from _spark_plugin.host.worker import Command, Step

_CONVERSIONS = {
    "sql.conversion:ArrowTableToRowsConversion._create_converter": (
        "none_on_identity binary_as_bytes"
    ),
    "sql.conversion:LocalDataToArrowConversion._create_converter": (
        "nullable none_on_identity int_to_decimal_coercion_enabled"
    ),
    "worker:LocalDataToArrowConversion.convert": "",
}
ARROW = Feature(
    "rows of Arrow-optimized UDFs",
    "Arrow-optimized UDFs convert rows as on stock",
    {"worker:read_single_udf": "", **(_CONVERSIONS if at_least(4, 1) else {})},
    versions=CHECKED,
)
Columns = list[list[Any]]
ToArrow = Callable[[list[Any]], Any]
"""Gives an Arrow array, or None to leave all of these values to stock."""


class Converters(Protocol):
    def from_arrow(self, types: list[Any], as_bytes: bool) -> Callable[[Any], Columns]:
        """Returns a function from an Arrow batch to its columns, as lists of Python values."""

    def to_arrow(self, data_type: Any, arrow_type: Any, int_to_decimal: bool) -> ToArrow: ...
    def count(self, rows: int) -> None: ...
    def through_pandas(self) -> None:
        """Notes that this step is left to stock."""


class _Loop(NamedTuple):
    """What stock's loop over a step's batches works with."""

    input_types: list[Any]
    binary_as_bytes: bool
    int_to_decimal: bool
    safecheck: bool
    call: Callable[[Columns], Iterable[tuple[list[Any], Any, Any]]]
    """Gives each UDF's results, with their Arrow type and their Spark type."""


def convert_with(step: Step, converters: Converters) -> None:
    """Call this before `step.read()`."""
    wraps = {
        "worker:read_single_udf": around(_noting),
        "worker:LocalDataToArrowConversion": _with_tables,
    }
    if not at_least(4, 1):
        converters.through_pandas()
    elif ARROW.install(wraps) and step.eval_type == EvalType.ARROW_BATCHED:
        step.arrow_state = []
        step.refine = functools.partial(_converting, step, converters)
    elif ARROW.is_on:
        step.arrow_state = _Tables(converters)


def _state() -> Any:
    """A list of what `read_single_udf` has returned so far, a UDTF's `_Tables`, or None."""
    return worker.current and worker.current.arrow_state


def _noting(stock: Any, *args: Any, **kwargs: Any) -> Any:
    udf = stock(*args, **kwargs)
    if isinstance(read := _state(), list):
        read.append(udf)
    return udf


def _converting(step: Step, converters: Converters, command: Command) -> Command:
    read, step.arrow_state = step.arrow_state, None
    try:
        if type(command.deserializer).__name__ == "ArrowBatchUDFSerializer":
            loop, command = _of_4_1(command)
        elif at_least(4, 2) and not step.arguments["runner_conf"].use_legacy_pandas_udf_conversion:
            loop = _of_4_2(command, read, step.arguments)
        else:
            converters.through_pandas()
            return command
    except (LookupError, AttributeError, TypeError, ValueError) as error:
        # `needs` cannot name the variables of a closure, or the attributes of an instance.
        ARROW.refuse(f"its Arrow-optimized UDFs differ: {error!r}")
        return command
    return command._replace(function=_over_batches(loop, converters))


def _of_4_2(command: Command, read: list[Any], arguments: dict[str, Any]) -> _Loop:
    held, conf = variables(command.function), arguments["runner_conf"]
    evaluate = held["_evaluate_batch_udf"]
    each = [(*info[:4], udf[3]) for info, udf in zip(held["udf_infos"], read, strict=True)]

    def call(columns: Columns) -> Iterator[tuple[list[Any], Any, Any]]:
        for function, offsets, takes_nothing, *types in each:
            given = zip(*[columns[offset] for offset in offsets], strict=True)
            yield evaluate(function, [()] * len(columns[0]) if takes_nothing else given), *types

    types = [field.dataType for field in arguments["eval_conf"].input_type]
    return _Loop(
        types, conf.binary_as_bytes, conf.int_to_decimal_coercion_enabled, conf.safecheck, call
    )


def _of_4_1(command: Command) -> tuple[_Loop, Command]:
    """In 4.1 the serializer converts the values, so it is swapped for one that passes batches."""
    serializers, stock = module("sql.pandas.serializers"), command.deserializer
    dump_arrays = serializers.ArrowStreamArrowUDFSerializer.dump_stream

    def call(columns: Columns) -> Any:
        packed = next(command.function(0, [columns]))
        return [packed] if type(packed[0]) is list else packed

    def dump_stream(batches: Iterable[Any], stream: Any) -> None:
        columns = ([(column, column.type) for column in batch.columns] for batch in batches)
        dump_arrays(stock, columns, stream)

    settings = stock._binary_as_bytes, stock._int_to_decimal_coercion_enabled, stock._safecheck
    plain = command._replace(deserializer=serializers.ArrowStreamSerializer())
    return _Loop(stock._input_types, *settings, call), udfs.written_by(plain, dump_stream)


def _over_batches(loop: _Loop, converters: Converters) -> Callable[[int, Any], Iterator[Any]]:
    import pyarrow as pa

    columns_of = converters.from_arrow(loop.input_types, loop.binary_as_bytes)
    to_arrow: dict[int, ToArrow] = {}

    def array_of(udf: int, results: list[Any], arrow_type: Any, data_type: Any) -> Any:
        if udf not in to_arrow:
            to_arrow[udf] = converters.to_arrow(data_type, arrow_type, loop.int_to_decimal)
        if (array := to_arrow[udf](results)) is not None:
            return array
        convert = row_types.for_arrow(data_type, True, loop.int_to_decimal)
        converted = [convert(result) for result in results] if convert else results
        try:
            return pa.array(converted, type=arrow_type)
        except pa.ArrowInvalid:
            return pa.array(converted).cast(target_type=arrow_type, safe=loop.safecheck)

    def results_of(batch: Any) -> Any:
        converters.count(len(batch))
        columns = columns_of(batch) or [[None] * len(batch)]
        arrays = [array_of(udf, *made) for udf, made in enumerate(loop.call(columns))]
        return pa.RecordBatch.from_arrays(arrays, [f"_{udf}" for udf in range(len(arrays))])

    return lambda index, batches: (results_of(batch) for batch in batches)


class _Tables:
    """Converts the rows of each call of a UDTF to an Arrow table.

    Stock builds its converters again for every call. Here it converts the first call's rows, which
    gives the Arrow schema, and after that only the rows that the C cannot.
    """

    def __init__(self, converters: Converters) -> None:
        self._converters = converters
        self._struct: Any = None
        self._schema: Any = None
        self._to_arrow: ToArrow = lambda rows: None

    def convert(self, stock: Any, rows: list[Any], struct: Any, *args: Any) -> Any:
        import pyarrow as pa

        if struct is self._struct and (array := self._to_arrow(rows)) and not array.null_count:
            self._converters.count(len(rows))
            return pa.Table.from_arrays(array.flatten(), schema=self._schema)
        table = stock(rows, struct, *args)
        if self._struct is None:
            self._to_arrow = self._converters.to_arrow(struct, pa.struct(table.schema), False)
            self._struct, self._schema = struct, table.schema
        return table


def _with_tables(stock: Any) -> type:
    """The worker's LocalDataToArrowConversion, whose `convert` asks the step's `_Tables`."""

    def convert(*args: Any) -> Any:
        if isinstance(tables := _state(), _Tables):
            return tables.convert(stock.convert, *args)
        return stock.convert(*args)

    return type(stock.__name__, (stock,), {"convert": staticmethod(convert)})
