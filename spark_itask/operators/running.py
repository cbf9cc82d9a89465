"""How an operator runs in a task: as a generator of outputs, on a scale loop."""

import gc
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from spark_itask import kernel
from spark_itask.scale_loop import ScaleLoop

Outputs = Generator[Iterable[Any], None, None]


def run(operator: Callable[..., Outputs], *args: Any) -> Iterator[Any]:
    """The records of `operator(*args)`. Like stock's operators, it starts work at once."""
    records = kernel.Outflow(operator(*args), None)
    records.prime()
    return records


class MapSideLoop(ScaleLoop):
    """Its interrupts cost no spill, so it leaves half its room for writing the shuffle."""

    def __init__(self, name: str) -> None:
        super().__init__(name, slow_start=False)

    def pressed(self) -> bool:
        return super().pressed() or self.growth > self.room // 2


@contextmanager
def holding() -> Iterator[None]:
    """While a slice is read in. Full collections would walk it again and again, and free nothing.

    Young cycles are collected as usual. Old ones count as growth, and go at the next interrupt.
    """
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, max(old, 1000))
    try:
        yield
    finally:
        gc.set_threshold(*gc.get_threshold()[:2], old)
