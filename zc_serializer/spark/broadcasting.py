"""Takes over `SparkContext.broadcast`, and the closures that PySpark broadcasts by itself.

Only the bytes of the file change, and who loads them.
"""

import functools
from collections.abc import Callable
from typing import Any, BinaryIO

from pyspark import Broadcast, cloudpickle
from pyspark.serializers import CloudPickleSerializer

from _spark_plugin.host import broadcasts
from _spark_plugin.host.features import around
from zc_serializer.broadcast.closure import Closure
from zc_serializer.broadcast.writer import BroadcastWriter
from zc_serializer.fallback import Code
from zc_serializer.image.reductions import Raising
from zc_serializer.spark.application import Application, applications
from zc_serializer.spark.broadcast_variable import ZCBroadcast, loaded_anew

_LEAST = 256 << 10  # a smaller file is unpickled in a few milliseconds
_PICKLED = Code.PICKLED.because(
    "A broadcast was pickled whole. It is nested over 128 deep, has over 4,096 classes, or "
    "holds a list or dict whose class has pickle hooks of its own."
)
_NO_ROOM = Code.NO_ROOM.because(
    "A broadcast was pickled, since the driver had no memory or disk for its other form."
)


def install() -> None:
    if broadcasts.BROADCASTS.install({"context:SparkContext.broadcast": around(_broadcast)}):
        broadcasts.on_command(_pickle_command)


def _pickle_command(sc: Any, command: Any) -> bytes | None:
    application = applications.get(sc)
    if not application or application.broadcast_obstacle:
        return None
    dumps: Callable[[Any], bytes] = CloudPickleSerializer().dumps
    threshold = broadcasts.closure_threshold(sc)
    closure = Closure(command, threshold, cloudpickle.CloudPickler, dumps)
    if closure.buffers:
        return dumps(loaded_anew(sc.broadcast(closure)))
    pickled = closure.pickled
    return dumps(sc.broadcast(pickled)) if len(pickled) > threshold else pickled


def _broadcast(stock: Any, sc: Any, value: Any) -> Any:
    application = applications.get(sc)
    if not application or type(value) in (bytes, str):  # these gain nothing
        return stock(sc, value)
    if reason := application.broadcast_obstacle:
        application.leave_to_stock("broadcasts", reason)
        return stock(sc, value)
    return broadcasts.create(sc, value, functools.partial(_dump, application))


def _dump(application: Application, broadcast: Any, value: Any, file: BinaryIO) -> None:
    writer = BroadcastWriter()
    # The file is opened again, so that a failed write leaves no bytes in the buffer of `file`.
    try:
        with open(file.name, "wb") as ours:
            reason = "" if writer.write(value, ours) else _PICKLED
            size = ours.tell()
    except (OSError, MemoryError):
        reason = _NO_ROOM
    if reason or (size < _LEAST and not writer.mapped_bytes and not writer.hooks_run):
        file.truncate(0)
        try:
            writer.pickle(value, file)
        except Exception as error:
            Broadcast.dump(broadcast, Raising(error), file)
        file.close()
        if reason:
            application.leave_to_stock("broadcasts", reason)
    else:
        file.close()
        broadcast.__class__, broadcast._zc_counts = ZCBroadcast, application.counts
        application.counts.add({"broadcasts": 1, "broadcast_bytes": size})
