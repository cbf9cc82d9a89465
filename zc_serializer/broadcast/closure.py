"""Pickles a task's functions as stock does, but keeps their large buffers out of the pickle."""

import pickle
from array import array
from collections import ChainMap
from collections.abc import Callable
from typing import Any

from zc_serializer.broadcast import tensors
from zc_serializer.broadcast.writer import takes_any_buffer
from zc_serializer.image import blob_forms, reductions


class Closure:
    """As the value of a broadcast, it arrives as the command that it was made from.

    `pickler` and `dumps` are Spark's. The first `threshold` bytes of buffers stay in the pickle,
    so there are `buffers` only if stock would have broadcast the command too.
    """

    def __init__(
        self, command: Any, threshold: int, pickler: Any, dumps: Callable[[Any], bytes]
    ) -> None:
        self.buffers: list[tuple[pickle.PickleBuffer, bool]] = []  # and whether it is read-only
        self._left = threshold
        if ours := tensors.weights_only(self._goes_apart):
            table = ChainMap(pickler.dispatch_table, ours)
            pickler = type("Pickler", (pickler,), {"dispatch_table": table})
        self.pickled = reductions.dumps(pickler, command, dumps, buffer_callback=self._in_band)
        ours.clear()  # a class lasts until a collection, and must not keep the buffers so long

    def __reduce__(self) -> tuple[Any, ...]:
        return _command, (self.pickled, self.buffers)

    def _goes_apart(self, size: int) -> bool:
        self._left -= size
        return self._left < 0 and size >= blob_forms.MIN_MAPPED

    def _in_band(self, buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if not (self._goes_apart(len(view)) and takes_any_buffer(buffer)):
            return True
        copy = array("B")  # taken now, as pickle's is: a later hook may change the buffer
        copy.frombytes(view)
        self.buffers.append((pickle.PickleBuffer(copy), view.readonly))
        return False


def _command(pickled: bytes, buffers: list[tuple[Any, bool]]) -> Any:
    """A read-only buffer that was copied and not mapped must arrive as bytes, as on stock."""
    given = (
        bytes(own) if readonly and type(own) is bytearray else own for own, readonly in buffers
    )
    return pickle.loads(pickled, encoding="bytes", buffers=given)
