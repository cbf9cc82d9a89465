"""What the replaced methods of RDD run in workers."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from _spark_plugin.version import with_version_check
from spark_itask import kernel
from spark_itask.operators.running import Outputs
from spark_itask.spark.executor import current_task


def run(operator: Callable[..., Outputs], *args: Any) -> Iterator[Any]:
    """The records of an operator in this task. Like stock's operators, it starts work at once."""
    records = kernel.OutputIterator(operator(current_task(), *args), None)
    records.prime()
    return records


class Partial:
    """Unpickles as a functools.partial, with a clear error if the executor lacks this package."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = function, *args

    def __reduce__(self) -> tuple[Any, ...]:
        return with_version_check(functools.partial, *self._call)


class Unread:
    """A deserializer that leaves the choice of the real one to the task's function."""

    def __reduce__(self) -> tuple[Any, ...]:
        return with_version_check(Unread)

    def load_stream(self, stream: Any) -> Iterator[Callable[[Any], Any]]:
        yield lambda deserializer: deserializer.load_stream(stream)
