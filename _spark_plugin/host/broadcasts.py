"""Writes a broadcast's file in another form. Spark distributes its bytes as usual."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, BinaryIO

from pyspark import Broadcast

from _spark_plugin.host.features import Feature, Wrap, around, at_least, require_parameters

BROADCASTS = Feature(
    "the serializer's broadcasts",
    "broadcasts stay as they are",
    {
        "context:SparkContext.broadcast": "_pickled_broadcast_vars",
        "broadcast:Broadcast.__init__": "sc value pickle_registry dump _jbroadcast",
        "broadcast:Broadcast.value": "load_from_path",
    },
    check=lambda: require_parameters({"context:SparkContext.broadcast": "self value"}),
)
_PREPARE = "_prepare_for_python_RDD"
CLOSURES = Feature(
    "shared buffers of large closures",
    "each worker has its own copy of a large closure",
    {
        f"rdd:{_PREPARE}": "CloudPickleSerializer _jvm _jsc getBroadcastThreshold",
        "broadcast:Broadcast.__init__": "path _path",
    },
    check=lambda: require_parameters({f"rdd:{_PREPARE}": "sc command"}),
)


def on_command(dumps: Callable[[Any, Any], bytes | None]) -> None:
    """Has `dumps(sc, command)` pickle the functions of each stage and UDF.

    If it returns None, PySpark pickles them.
    """

    def prepare(stock: Any, sc: Any, command: Any) -> Any:
        if (pickled := dumps(sc, command)) is None:
            return stock(sc, command)
        # Stock still supplies the environment, and the broadcasts that `dumps` has registered.
        return pickled, *stock(sc, None)[1:]

    wraps: dict[str, Wrap] = {f"rdd:{_PREPARE}": around(prepare)}
    if not at_least(4, 0):
        wraps[f"sql.udf:{_PREPARE}"] = around(prepare)
    CLOSURES.install(wraps)


def closure_threshold(sc: Any) -> int:
    """PySpark broadcasts a command whose pickle has more bytes."""
    return int(sc._jvm.PythonUtils.getBroadcastThreshold(sc._jsc))


def kept_open(broadcast: Any) -> BinaryIO:
    """In a worker: its file, kept open since the JVM may delete it while it is still in use."""
    if "_zc_file" not in vars(broadcast):
        broadcast._zc_file = open(broadcast._path, "rb")  # noqa: SIM115
        weakref.finalize(broadcast, broadcast._zc_file.close)
    file: BinaryIO = broadcast._zc_file
    return file


def create(sc: Any, value: Any, dump: Callable[[Any, Any, BinaryIO], None]) -> Any:
    """A Broadcast whose file is written and closed by `dump(broadcast, value, file)`.

    Afterwards its public `dump` method is PySpark's again, and writes a pickle.
    """
    made = Broadcast.__new__(Broadcast)
    vars(made)["dump"] = functools.partial(dump, made)
    try:
        made.__init__(sc, value, sc._pickled_broadcast_vars)  # type: ignore[misc]
    finally:
        del made.dump
    return made


def is_in_driver(broadcast: Any) -> bool:
    return broadcast._jbroadcast is not None
