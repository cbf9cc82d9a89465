"""What spilling needs of the ITask that it serves. `ScaleLoop` provides it."""

from typing import Protocol

from spark_itask.runtime.budget import MemoryBudget
from spark_itask.runtime.record_format import RecordFormat
from spark_itask.runtime.task import Task


class StorageOwner(Protocol):
    name: str
    task: Task
    budget: MemoryBudget
    format: RecordFormat
    forced: bool
    """Under spark.itask.forceInterrupts, when even small inputs should take the long way."""

    def count(self, counter: str) -> None: ...
