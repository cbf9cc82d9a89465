"""Writes a broadcast value. Like stock, and unlike a shuffle, it follows plain pickle's rules."""

import copyreg
import pickle
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import IO, Any

from zc_serializer.broadcast import layout, tensors
from zc_serializer.image import blob_forms, classes, extension, header

# Stands where Classes expects cloudpickle: every class and function goes by name.
_PICKLER = SimpleNamespace(
    dispatch_table=copyreg.dispatch_table, reducer_override=lambda value: NotImplemented
)
_PICKLE = SimpleNamespace(dumps=pickle.dumps, CloudPickler=lambda *_: _PICKLER)


class BroadcastWriter:
    array_maker = staticmethod(classes.array_maker)

    _file: IO[bytes]

    def __init__(self) -> None:
        self._classes = classes.Classes(_PICKLE)
        self._pieces: list[tuple[int, int]] = []
        self._globals = 0
        self.mapped_bytes = self.hooks_run = 0

    def write(self, value: Any, file: IO[bytes]) -> bool:
        """False if the value must be left to pickle, which may have an error to raise."""
        self._file = file
        file.write(layout.MAGIC)
        partitioner = extension.native.Partitioner(self, 1, None, False, sys.maxsize)
        partitioner.single = True
        partitioner.fill(iter([value]))
        self.hooks_run = partitioner.reduced
        taken = partitioner.take(0, True)
        assert taken is not None
        segment, _, _, expanded, _, _, deferred = taken
        if deferred:
            return False
        self.piece(memoryview(segment)[header.SIZE :])
        pickles = list(map(self._classes.pickle, range(self._globals)))
        offset, _ = self._append(pickle.dumps(tuple(layout.Index(self._pieces, pickles, expanded))))
        self._file.write(layout.OFFSET.pack(offset))
        self._file.flush()
        return True

    def pickle(self, value: Any, file: IO[bytes]) -> None:
        """Writes stock's file instead, with the results of the hooks that `write` has run."""
        self._classes.reductions.keep(0)
        self._classes.reductions.pickler(0, pickle.Pickler)(file, 5).dump(value)

    def address(self) -> int:
        return 0

    def piece(self, program: Any) -> None:
        self._pieces.append(self._append(program))

    def blob(self, reducer: int, value: Any, form: int, shared: bool) -> tuple[bytes, bool]:
        view = blob_forms.bytes_of(value, form)
        if _is_mapped(len(view)) and takes_any_buffer(value):
            form = blob_forms.READONLY_MAPPING if view.readonly else blob_forms.MAPPING
            self._file.write(bytes(-self._file.tell() % layout.ALIGNMENT))
            self.mapped_bytes += len(view)
        else:
            form = blob_forms.COPIED.get(form, form)
        return layout.REFERENCE.pack(form, *self._append(view)), True

    def classify(self, cls: type) -> tuple[int, Callable[[Any], Any] | None]:
        if cls is tensors.storage_class() and cls not in copyreg.dispatch_table:
            return classes.PLAIN, partial(tensors.reduce_storage, _is_mapped)
        kind, reducer = self._classes.classify(cls)
        return kind, _reduce_array if kind == classes.ARRAY else reducer

    def number(self, reducer: int, value: Any) -> int:
        number = self._classes.number(value)
        self._globals = max(self._globals, number + 1)
        return number

    def _append(self, data: Any) -> tuple[int, int]:
        return self._file.tell(), self._file.write(data)


def _is_mapped(size: int) -> bool:
    return size >= blob_forms.MIN_MAPPED


def takes_any_buffer(value: Any) -> bool:
    """Whether the class that pickled this buffer can be given a memoryview when it is unpickled.

    On stock every buffer comes back as bytes or a bytearray. A class that pickled one of those may
    rely on getting that type back. A class that pickled anything else must already convert it.
    """
    return isinstance(value, pickle.PickleBuffer) and type(memoryview(value).obj) not in (
        bytes,
        bytearray,
    )


def _reduce_array(array: Any) -> Any:
    """NumPy offers no buffer for a slice with gaps, or for times, such as a pandas frame's."""
    dtype, flags = array.dtype, array.flags
    if (
        _is_mapped(array.nbytes)
        and array.ndim <= 2
        and dtype.isnative
        and dtype.kind in ("Mm" if flags.forc else "Mmbiufc")
    ):
        order = "F" if flags.fnc else "C"
        flat = array.ravel(order) if flags.writeable else array.flatten(order)
        return type(array), (
            array.shape,
            dtype,
            pickle.PickleBuffer(flat.view("u1")),
            0,
            None,
            order,
        )
    return array.__reduce_ex__(5)
