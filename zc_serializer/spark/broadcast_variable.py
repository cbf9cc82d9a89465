"""A Broadcast whose file is in the plugin's form, in the driver and in Spark's workers."""

import os
import pickle
from collections import Counter
from typing import Any, BinaryIO

from pyspark import Broadcast, cloudpickle

from _spark_plugin import collector
from _spark_plugin.host.broadcasts import is_in_driver, kept_open
from _spark_plugin.version import with_version_check
from zc_serializer.broadcast import layout
from zc_serializer.broadcast.reader import BroadcastReader
from zc_serializer.fallback import counter_of
from zc_serializer.image import extension


class ZCBroadcast(Broadcast[Any]):
    _zc_counts: Any  # an Accumulator

    def __reduce__(self) -> tuple[Any, ...]:
        # The version check needs cloudpickle, but this may be inside another broadcast's value,
        # which plain pickle writes. So it is pickled here.
        in_worker = _Call(_adopt, *super().__reduce__(), self._zc_counts)
        return pickle.loads, (cloudpickle.dumps(in_worker),)

    def load_from_path(self, path: str) -> Any:
        with open(path, "rb") as file:
            return self.read(file) if _is_ours(file) else super().load_from_path(path)

    def read(self, file: BinaryIO) -> Any:
        in_driver = is_in_driver(self)
        reader = BroadcastReader(file, in_driver)
        with collector.paused():
            value = reader.load()
        if not in_driver:
            counts = Counter(broadcast_loads=1, broadcast_mapped_bytes=reader.mapped_bytes)
            if extension.MISSING:
                counts[counter_of(extension.MISSING)] = 0
            self._zc_counts.add(counts)
        return value


class _Call:
    """Unpickles as `function(*arguments)`, once the executor's install has been checked."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, *arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return with_version_check(*self._call)


def loaded_anew(broadcast: Any) -> Any:
    """Unpickles as the broadcast's value, loaded afresh: no task sees what another wrote to it."""
    return _Call(_load_anew, broadcast)


def _load_anew(broadcast: Any) -> Any:
    file = kept_open(broadcast)
    if _is_ours(file):
        return broadcast.read(file)
    file.seek(0)
    return pickle.load(file)


def _is_ours(file: BinaryIO) -> bool:
    return os.pread(file.fileno(), len(layout.MAGIC), 0) == layout.MAGIC


def _adopt(find: Any, arguments: tuple[Any, ...], counts: Any) -> Any:
    """The worker has made a stock Broadcast for the file, which has not read it yet."""
    broadcast = find(*arguments)
    broadcast.__class__, broadcast._zc_counts = ZCBroadcast, counts
    return broadcast
