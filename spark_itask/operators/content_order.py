"""An order of records that follows from their contents alone, however they were made or copied.

A pickle will not do for that: it also shows which objects are shared, and how a set was filled.
"""

import copyreg
import struct
from collections.abc import Collection, Iterable
from operator import itemgetter
from types import FunctionType
from typing import Any

import xxhash

from spark_itask.contracts.reuse import safe_to_hold
from spark_itask.operators.running import OperatorLoop, Outputs
from spark_itask.operators.sorting import sorted_in
from spark_itask.runtime.task import Task

_HEAD = 48
"""A sort key starts with this many bytes of content, so later fields only break ties."""
_DEEPEST = 32
_FLOAT = struct.Struct(">cd").pack


def sort(task: Task, name: str, records: Iterable[Any]) -> Outputs:
    """(position in the input, record), by content. Records that tie are interchangeable."""
    with OperatorLoop(name, task) as loop:
        ranked = ((rank(pair[1]), pair) for pair in enumerate(safe_to_hold(loop, records)))
        for output in sorted_in(loop, None, False, ranked):
            yield map(itemgetter(1), output)


def rank(record: Any) -> bytes:
    try:
        content = _tree(record, _DEEPEST)
    except RecursionError:
        content = _graph(record)
    return _short(content)


def _short(data: Any) -> bytes:
    if len(data) <= _HEAD:
        return bytes(data)
    return bytes(data[:_HEAD]) + xxhash.xxh3_128_digest(data)


def _tree(value: Any, levels: int) -> bytes:
    """The value's content as bytes. An object that occurs twice is encoded twice."""
    if leaf := _leaf(value):
        return leaf
    if not levels:
        raise RecursionError
    kind, parts = _parts(value)
    contents = [_tree(part, levels - 1) for part in parts]
    return kind + b"".join(sorted(contents) if kind == b"{" else contents) + b")"


def _graph(record: Any) -> bytes:
    """For a record that is deep or has a cycle. Each object is read once."""
    content, waiting = bytearray(), [record]
    seen: dict[int, tuple[int, Any]] = {}  # it holds the object, so that its id stays its own
    while waiting:
        if leaf := _leaf(value := waiting.pop()):
            content += leaf
        elif id(value) in seen:
            content += b"^%x," % seen[id(value)][0]
        else:
            seen[id(value)] = len(seen), value
            kind, parts = _parts(value)
            content += b"%b%x," % (kind, len(parts))
            waiting += reversed(list(parts))
    return bytes(content)


def _leaf(value: Any) -> bytes:
    """Empty for a value that has parts."""
    kind = type(value)
    if kind is int:
        return b"i%x," % value
    if kind is str:
        return b"s%x,%b" % (len(value), _short(value.encode(errors="surrogatepass")))
    if kind is float:
        return _FLOAT(b"f", value)
    if kind is bytes or kind is bytearray:
        return b"b%x,%b" % (len(value), _short(value))
    return b"%r," % value if value is None or kind is bool else b""


def _parts(value: Any) -> tuple[bytes, Collection[Any]]:
    """Its kind, which is "{" if its parts have no order, and what pickle would build it from."""
    kind = type(value)
    if kind is tuple or kind is list:
        return b"(" if kind is tuple else b"[", value
    if kind is dict or kind is set or kind is frozenset:
        return b"{", value.items() if kind is dict else value
    if isinstance(value, (type, FunctionType)):
        return b"<", [value.__qualname__]
    try:
        reduce = copyreg.dispatch_table.get(kind)
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except MemoryError:
        raise
    except Exception:  # a record that stays in its task need not be picklable
        return b"<", [kind]
    if isinstance(reduced, str):
        return b"<", [reduced]
    build, arguments, state, items, entries = (*reduced, None, None, None)[:5]
    return b"<", [build, arguments, state, list(items or ()), dict(entries or ())]
