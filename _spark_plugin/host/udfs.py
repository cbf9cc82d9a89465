"""UDFs on the driver, and their Arrow batches in the worker. Importing this imports no PySpark."""

import functools
import importlib
import inspect
import io
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from _spark_plugin import imports
from _spark_plugin.host.features import Feature, Mismatch, around, module
from _spark_plugin.host.worker import Command

Evaluate = Callable[[Iterable[Any]], Iterator[Any]]
"""Does all that stock does with these Arrow batches, and leaves them unchanged."""

_PARAMETERS = ["self", "func", "returnType", "name", "evalType", "deterministic"]
_declared: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def _decorated_udfs(name: str, where: str) -> Feature:
    def check() -> None:
        parameters = inspect.signature(module(where).UserDefinedFunction.__init__).parameters
        if list(parameters)[:6] != _PARAMETERS:
            raise Mismatch("UserDefinedFunction has other parameters")

    needs = {
        f"{where}:UserDefinedFunction.__init__": "func evalType _name",
        f"{where}:UserDefinedFunction._wrapped": "_unwrapped",
    }
    return Feature(name, "decorated UDFs are not sliced", needs, check=check)


CLASSIC = _decorated_udfs("the decorator on UDFs", "sql.udf")
CONNECT = _decorated_udfs("the decorator under Spark Connect", "sql.connect.udf")
_DECORATED = {"sql.udf": CLASSIC, "sql.connect.udf": CONNECT}
_LOAD_STREAM = "sql.pandas.serializers:ArrowStreamSerializer.load_stream"
BATCHES = Feature(
    "smaller batches for UDFs",
    "UDFs get Spark's own batches",
    {
        _LOAD_STREAM: "open_stream",
        "sql.pandas.serializers:SpecialLengths.START_ARROW_STREAM": "",
    },
)


def on_create(adapt: Callable[[Any], None]) -> None:
    """`adapt(udf)` may change the `func` and `evalType` of each new UDF, Spark Connect's too."""

    def init(stock: Any, udf: Any, *args: Any, **kwargs: Any) -> None:
        stock(udf, *args, **kwargs)
        declared = udf.evalType
        adapt(udf)
        if udf.evalType != declared:
            _declared[udf] = declared

    def wrapped(stock: Any, udf: Any) -> Any:
        wrapper = stock(udf)
        wrapper.evalType = declared_type(udf)  # GroupedData.apply knows no other
        return wrapper

    def install(where: str, _: Any) -> None:
        udf = f"{where}:UserDefinedFunction"
        _DECORATED[where].install(
            {f"{udf}.__init__": around(init), f"{udf}._wrapped": around(wrapped)}
        )

    for where in _DECORATED:
        imports.when_imported(f"pyspark.{where}", functools.partial(install, where))


def is_creation_unseen() -> bool:
    """Whether this process may make a UDF that `on_create` is not told of."""
    return CLASSIC.is_refused or CONNECT.is_refused


def is_udf(value: Any) -> bool:
    """Whether pandas_udf, arrow_udf or udf has returned it."""
    return all(hasattr(value, name) for name in ("func", "evalType", "asNondeterministic"))


def declared_type(udf: Any) -> int:
    eval_type: int = _declared.get(udf, udf.evalType)
    return eval_type


def with_function(udf: Any, function: Callable[..., Any]) -> Any:
    """A new UDF that differs from this one in its function alone."""
    old = getattr(udf, "_unwrapped", udf)
    new = type(old)(function, old.returnType, old._name, declared_type(old), udf.deterministic)
    return new._wrapped()


def require_frame(result: Any, arrow: bool) -> None:
    """Raises what stock does if a grouped function returns something else."""
    kind = importlib.import_module("pyarrow" if arrow else "pandas")
    name = "Table" if arrow else "DataFrame"
    if not isinstance(result, getattr(kind, name)):
        from pyspark.errors import PySparkTypeError

        names = {"expected": f"{kind.__name__}.{name}", "actual": type(result).__name__}
        raise PySparkTypeError(None, "UDF_RETURN_TYPE", names)  # 4.0 renamed the parameters


class _Writing:
    """A serializer with another `dump_stream`. An RDD's functions may use the original."""

    def __init__(self, serializer: Any, dump_stream: Callable[[Any, Any], None]) -> None:
        vars(self).update(_serializer=serializer, dump_stream=dump_stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._serializer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._serializer, name, value)


def written_by(command: Command, dump_stream: Callable[[Any, Any], None]) -> Command:
    return command._replace(serializer=_Writing(command.serializer, dump_stream))


def within(command: Command, context: Callable[[], AbstractContextManager[Any]]) -> Command:
    """Has the step read, evaluate and write its batches inside `context()`."""

    def dump(outputs: Any, stream: Any) -> None:
        with context():
            command.serializer.dump_stream(outputs, stream)

    return written_by(command, dump)


class _Loaded(NamedTuple):
    """Stands for the stream that these batches came from."""

    batches: Iterable[Any]

    def load(self) -> Iterator[Any]:
        yield from self.batches


def _load_stream(stock: Any, serializer: Any, stream: Any) -> Any:
    return stream.load() if type(stream) is _Loaded else stock(serializer, stream)


def on_batches(
    command: Command, run: Callable[[Evaluate, Iterator[Any]], Iterator[Any]]
) -> Command:
    """Hands a step to `run(evaluate, batches)`, which gives its output.

    `batches` are Arrow's, as the JVM sent them.
    """
    if not BATCHES.install({_LOAD_STREAM: around(_load_stream)}):
        return command
    # Up to 4.2 a subclass converts the batches that this one loads.
    arrow_stream = module("sql.pandas.serializers").ArrowStreamSerializer
    converter = command.deserializer
    try:
        list(converter.load_stream(_Loaded(())))
    except Exception:
        BATCHES.refuse(f"its {type(command.deserializer).__name__} reads batches in another way")
        return command

    def evaluate(index: int, batches: Iterable[Any]) -> Any:
        return command.function(index, converter.load_stream(_Loaded(batches)))

    return command._replace(
        function=lambda index, batches: run(functools.partial(evaluate, index), batches),
        deserializer=arrow_stream(),
    )


def rows_in(item: Any) -> int:
    """Of what the deserializer gives a step whose batches may be cut: a batch, or its columns."""
    return len(item[0]) if type(item) is list and item else len(item)


def as_batch(serializer: Any, output: Any) -> Any:
    """The Arrow batch that the JVM would get for one output. Up to 4.1 the serializer makes it."""
    import pyarrow as pa

    if isinstance(output, pa.RecordBatch):
        return output
    serializer.dump_stream(iter([output]), written := io.BytesIO())
    return pa.ipc.open_stream(written.getbuffer()[4:]).read_next_batch()


def start_arrow_stream(stream: Any) -> None:
    """For just before the first batch, so that an error in making that is reported as usual."""
    marker = module("sql.pandas.serializers").SpecialLengths.START_ARROW_STREAM
    module("serializers").write_int(marker, stream)


def unbatched(serializer: Any) -> Any:
    """The serializer of a pickled UDF's frames, each a list of results."""
    return serializer.serializer
