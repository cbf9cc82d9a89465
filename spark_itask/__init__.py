"""Interruptible tasks (ITask) for PySpark."""

from spark_itask.checking import check
from spark_itask.data_partition import DataPartition
from spark_itask.decorator import current_slice, interruptible
from spark_itask.errors import BrokenPromiseError, CannotFitError, SpillError
from spark_itask.model import ITask, MITask
from spark_itask.reporting import report
from spark_itask.spark import stats

__all__ = [
    "BrokenPromiseError",
    "CannotFitError",
    "DataPartition",
    "ITask",
    "MITask",
    "SpillError",
    "check",
    "current_slice",
    "interruptible",
    "report",
    "stats",
]
