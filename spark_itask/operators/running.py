"""How an operator runs in a task: as a generator of outputs, on a scale loop."""

import gc
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from spark_itask import kernel
from spark_itask.errors import CannotFitError
from spark_itask.scale_loop import ScaleLoop

Outputs = Generator[Iterable[Any], None, None]


def run(operator: Callable[..., Outputs], *args: Any) -> Iterator[Any]:
    """The records of `operator(*args)`. Like stock's operators, it starts work at once."""
    records = kernel.Outflow(operator(*args), None)
    records.prime()
    return records


class OperatorLoop(ScaleLoop):
    """An operator's memory grows as it reads, so it needs no slow start."""

    def __init__(self, name: str) -> None:
        super().__init__(name, slow_start=False)

    def cannot_fit(self, subject: str | None = None) -> CannotFitError:
        """With no key to blame it names the record, and gives no advice about user functions."""
        subject = subject or (self.subject() if self.subject else None)
        position = self.slice.offset + self._read_so_far()
        return super().cannot_fit(subject or f"a record at or before position {position}")


class MapSideLoop(OperatorLoop):
    """Its interrupts cost no spill, so it leaves half its room for writing the shuffle."""

    def pressed(self) -> bool:
        return super().pressed() or self.growth > self.room // 2


@contextmanager
def holding(loop: ScaleLoop) -> Iterator[None]:
    """While a slice is read in. Full collections would walk it again and again, and free nothing.

    Young cycles are collected as usual. Old ones count as growth, and go at the next interrupt.
    """
    young, middle, old = gc.get_threshold()
    if loop.task.settings.tune_gc:
        gc.set_threshold(young, middle, max(old, 1000))
    try:
        yield
    finally:
        gc.set_threshold(*gc.get_threshold()[:2], old)
