"""The sizes of objects whose contents `gc.get_referents` does not show, such as a BytesIO."""

import sys
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from io import SEEK_END, BytesIO, StringIO
from operator import attrgetter
from typing import Any

from _spark_plugin.stored_group import StoredGroup

_DECLINED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def size_of_bytes_io(stream: BytesIO) -> int:
    if (size := BytesIO.__sizeof__(stream)) < 1024:
        # That leaves out bytes that the stream shares, which getvalue() gives without a copy.
        with suppress(ValueError):  # it is closed
            return len(BytesIO.getvalue(stream))
    return size


def size_of_string_io(stream: StringIO) -> int:
    """Four bytes a character. Only seeking tells their number without a copy."""
    try:
        position = StringIO.tell(stream)
    except ValueError:  # it is closed
        return 0
    try:
        return 4 * StringIO.seek(stream, 0, SEEK_END)
    finally:
        StringIO.seek(stream, position)


def size_of_table(table: Any) -> int:
    """0 for anything but pandas' and Arrow's own classes, and for those that cannot tell."""
    kind, pandas = type(table), sys.modules.get("pandas")
    try:
        if kind is getattr(pandas, "DataFrame", None) or kind is getattr(pandas, "Series", None):
            # Counting every string of a frame would cost as much as the function's own work.
            sample = table.iloc[:: max(len(table) // 64, 1)]
            sizes = sample.memory_usage(index=False, deep=True)
            size = int(sizes.sum() if table.ndim == 2 else sizes)
            return size * len(table) // max(len(sample), 1)
        if type(kind) is type and kind.__module__ == "pyarrow.lib":
            return int(table.nbytes if hasattr(kind, "nbytes") else memoryview(table).nbytes)
    except _DECLINED:
        pass
    return 0


BY_CLASS: dict[type, Callable[[Any], int]] = {
    BytesIO: size_of_bytes_io,
    StringIO: size_of_string_io,
    Decimal: Decimal.__sizeof__,
    StoredGroup: attrgetter("nbytes"),
}
