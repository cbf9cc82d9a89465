"""A record's weight in Python: what runs without the C extension, and its specification.

A weighing looks at about `BUDGET` parts. It sees every part of a container of up to `WHOLE`, and
an even sample of a longer one. A container or a large value that it meets twice counts once.
"""

import gc
import mmap
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

BytesOf = Callable[[Any], int]

BUDGET, SHARE = 2048, 16
"""How many parts one weighing looks at, and how many of those each nested container is sure of."""
SHALLOW, DEEPEST = 4, 64
"""The levels of nesting that it follows after the budget is spent, and before."""
WHOLE, FIELDS, SAMPLE = 128, 32, 8
_OBJECT, _POINTER, _ENTRY, _DICT, _LARGE, _HEAVIEST = 64, 8, 32, 128, 256, 1 << 40

_sizers: list[tuple[type, BytesOf]] = []
_table_sizer: list[BytesOf] = []


def weigh_by(kind: type, sizer: BytesOf, /) -> None:
    """Names the function that gives the bytes of a class's instances, in place of their fields."""
    _sizers.append((kind, sizer))


def weigh_tables_with(sizer: BytesOf, /) -> None:
    """Names the function that gives the bytes of pandas and Arrow objects, and 0 for others."""
    _table_sizer[:] = [sizer]


def weigh(record: Any, /) -> int:
    """An estimate of the bytes that a record holds. It calls no method of the user's classes.

    No value makes it fail. A MemoryError, or what a signal handler raises, goes to the caller.
    """
    if weight := _flat(record):
        return weight
    if type(record) is tuple and len(record) <= FIELDS:
        weights = list(map(_flat, record))
        if all(weights) and (weight := sum(weights)) < SAMPLE * _LARGE:
            return 48 + weight
    try:
        return _Walk(record).weigh(record, 0, BUDGET)
    except RecursionError:  # the caller was close to the limit
        return _OBJECT


def _flat(value: Any) -> int:
    """0 for a value that may have parts."""
    kind = type(value)
    if kind is str:
        return 64 + len(value) if value.isascii() else str.__sizeof__(value)
    if kind is int:
        return 40 + int.bit_length(value) // 120 * 16
    if kind is float:
        return 40
    if kind is bytes:
        return 48 + len(value)
    return _POINTER if value is None or kind is bool else 0


def _step(length: int, budget: int) -> int:
    """The stride of the sample. It is odd, since two kinds of item often alternate."""
    if length <= FIELDS or length <= min(budget, WHOLE):
        return 1
    return length // (SAMPLE if budget < WHOLE else FIELDS) | 1


def _first(parts: Iterable[Any], count: int) -> list[Any]:
    try:
        return list(islice(parts, count))
    except RuntimeError:  # another thread changed the container
        return []


def _extrapolate(total: int, heaviest: int, looked: int, length: int) -> int:
    """A part that outweighs all the others together is taken to be the only one of its kind."""
    outlier = heaviest if looked >= SAMPLE and heaviest > total // 2 else 0
    return min(outlier + (total - outlier) * length // max(looked, 1), _HEAVIEST)


class _Walk:
    """The weighing of one record. It reads a subclass through its base, whose methods are safe."""

    def __init__(self, record: Any) -> None:
        self._seen, self._spent = {id(record)}, 0

    def weigh(self, value: Any, depth: int, budget: int) -> int:
        kind = type(value)
        if kind is tuple or kind is list:
            return 48 + self._add_up(value[:: _step(len(value), budget)], len(value), depth, budget)
        if kind is dict:
            return self._dict(value, depth, budget)
        if not issubclass(kind, (tuple, list, dict)):
            return _OBJECT + min(self._object(value, depth, budget), _HEAVIEST)
        base: Any = next(base for base in (tuple, list, dict) if issubclass(kind, base))
        length, end = base.__len__(value), self._spent + budget
        if base is dict:
            weight = self._dict(value, depth, budget)
        else:
            items = base.__getitem__(value, slice(None, None, _step(length, budget)))
            weight = 48 + self._add_up(items, length, depth, budget)
        if base is tuple or length > WHOLE:
            return weight
        referents = gc.get_referents(value)  # its fields, its class, then its items
        fields = next((i for i, part in enumerate(referents) if part is kind), 0)
        return weight + self._fields(referents[:fields], depth, end - self._spent)

    def _dict(self, value: dict[Any, Any], depth: int, budget: int) -> int:
        length = dict.__len__(value)
        looked = length if _step(length, budget) == 1 else FIELDS
        parts = _first(dict.values(value), looked)
        # The few names of a row are shared with every other row.
        parts += [
            key
            for key in _first(dict.keys(value), looked)
            if length > FIELDS or type(key) is not str or len(key) >= _LARGE
        ]
        whole = len(parts) if looked == length else 2 * length
        return _DICT + _ENTRY * length + self._add_up(parts, whole, depth, budget)

    def _object(self, value: Any, depth: int, budget: int) -> int:
        kind = type(value)
        if issubclass(kind, (type, ModuleType, FunctionType)):
            return 0
        for known, sizer in _sizers:
            if issubclass(kind, known):
                return sizer(value)
        base: Any
        for base, slot in (deque, _POINTER), (set, _ENTRY), (frozenset, _ENTRY):
            if issubclass(kind, base) and (length := base.__len__(value)) > FIELDS:
                parts = _first(base.__iter__(value), FIELDS if budget < WHOLE else WHOLE)
                return int(slot * length) + self._add_up(parts, length, depth, budget)
        size = 0
        for base in str, int, bytes, bytearray, array:
            if issubclass(kind, base):
                size = base.__sizeof__(value)
        if kind is memoryview or kind is mmap.mmap:
            with suppress(ValueError):  # it is closed
                return memoryview(value).nbytes
        for base in kind.__mro__ if type(kind) is type else ():
            if base.__name__ == "ndarray" and base.__module__ == "numpy":
                plain = base.__array__(value)
                if plain.dtype.kind != "O":
                    return int(plain.nbytes)
                items = plain.flat[:: _step(plain.size, budget)].tolist()
                return self._add_up(items, plain.size, depth, budget)
        if table := sum(sizer(value) for sizer in _table_sizer):
            return table
        fields = [part for part in gc.get_referents(value) if not issubclass(type(part), type)]
        return size + self._fields(fields, depth, budget)

    def _fields(self, fields: list[Any], depth: int, budget: int) -> int:
        total = self._add_up(fields[:: _step(len(fields), budget)], len(fields), depth, budget)
        # Pickling moves an instance's fields into a dict, which should not change its weight.
        has_dict = any(type(field) is dict for field in fields[:WHOLE])
        return max(total + _ENTRY * len(fields) - has_dict * (_DICT + _ENTRY), 0)

    def _add_up(self, parts: Sequence[Any], length: int, depth: int, budget: int) -> int:
        """The weight of `length` parts, of which these are a sample."""
        total = heaviest = repeats = 0
        nested = []
        for part in parts:
            if 0 < (weight := _flat(part)) < _LARGE:
                total += weight
            elif id(part) in self._seen:
                total += _POINTER
                repeats += 1
            else:
                self._seen.add(id(part))
                total += weight
                heaviest = max(heaviest, weight)
                if not weight:
                    nested.append(part)
        self._spent += len(parts)
        budget -= len(parts)
        if nested and depth >= (DEEPEST if budget > 0 else SHALLOW):
            total += _OBJECT * len(nested)
        elif nested:  # each may spend all but the others' shares
            chosen, end = min(len(nested), max(budget // SHARE, 2)), self._spent + budget
            share, weights = min(SHARE, budget // chosen), []
            for i in range(chosen):
                most = max(end - self._spent - SHARE * (chosen - 1 - i), share)
                weights.append(self.weigh(nested[i * len(nested) // chosen], depth + 1, most))
            total += _extrapolate(sum(weights), max(weights), chosen, len(nested))
            heaviest = max(heaviest, *weights)
        if length <= len(parts):
            return min(total, _HEAVIEST)
        if repeats > len(parts) // 2:  # a few values, over and over
            return total + _POINTER * length
        return _extrapolate(total, heaviest, len(parts), length)
