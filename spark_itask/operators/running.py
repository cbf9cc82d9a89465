"""How an operator runs in a task: as a generator of outputs, on a scale loop."""

from collections.abc import Generator, Iterable
from typing import Any

from spark_itask import kernel
from spark_itask.errors import MAKE_IT_SMALLER
from spark_itask.runtime.scale_loop import ScaleLoop
from spark_itask.runtime.sizing.sizer import MapSideSizer, Sizer
from spark_itask.runtime.task import Task

Outputs = Generator[Iterable[Any], None, None]


class OperatorLoop(ScaleLoop):
    """An operator's memory grows as it reads, so it needs no slow start."""

    _new_sizer = Sizer

    def __init__(self, name: str, task: Task) -> None:
        super().__init__(name, task, self._new_sizer())

    def _position(self) -> tuple[str, str]:
        """An operator has no options, so its error gives no advice about those."""
        position = self.slice.offset + self._read_so_far()
        return f"a record at or before position {position}", MAKE_IT_SMALLER


class MapSideLoop(OperatorLoop):
    _new_sizer = MapSideSizer

    def __enter__(self) -> ScaleLoop:
        if self.budget.worker.monitor.address_limit:
            kernel.trim()  # or the first slice would reuse an earlier task's memory unseen
        return super().__enter__()
