"""The paper's DataPartition: records with a tag and a cursor, in memory or on disk."""

import weakref
from collections.abc import Hashable, Iterable
from itertools import chain
from typing import Any

from spark_itask.runtime.record_format import RecordFormat
from spark_itask.runtime.worker import current_worker
from spark_itask.spark.executor import current_task
from spark_itask.spill.partition import Partition
from spark_itask.spill.spill_file import SpillFile

_shared_files: "weakref.WeakKeyDictionary[Any, weakref.ref[SpillFile]]" = (
    weakref.WeakKeyDictionary()
)


class DataPartition(Partition):
    """A queue of records that the partition manager moves to disk when memory is short.

    Reading moves the cursor and releases what has been read. A record must not be changed once
    it has been added. Partitions with equal tags are merged by one run of an MITask.
    """

    def __init__(self, records: Iterable[Any] = (), tag: Hashable = None) -> None:
        super().__init__(None)
        self.tag = tag
        self.extend(records)

    def __repr__(self) -> str:
        return f"DataPartition(tag={self.tag!r}, cursor={self.cursor}, length={len(self)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return DataPartition, (list(chain.from_iterable(self.batches())), self.tag)

    def _spill_file(self) -> SpillFile:
        """One file for all the partitions of an ITask, however many tags there are."""
        worker = current_worker()
        itask = worker.running[-1] if worker.running else None
        known = _shared_files.get(itask or worker)
        if (file := known() if known else None) is None:
            name, task = (itask.name, itask.task) if itask else ("DataPartition", current_task())
            file = SpillFile(name, task, RecordFormat())
            _shared_files[itask or worker] = weakref.ref(file)
        return file
