"""The operators' loops in Python: what runs without the C extension, and its specification.

Grouped values have two forms. A *piece* is `(key, (side, value, ...))`, and is what gets shuffled;
the side says which input of a join the values are from. A *row* is `(key, (group, ...))`, with one
group for each side.

A table whose filling failed, and an iterator that failed, raise RuntimeError from then on.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from spark_itask.kernel.portable import FAILED_BEFORE, staying_failed, take
from spark_itask.kernel.weights import weigh

Pair = tuple[Any, Any]
Row = tuple[Any, tuple[Any, ...]]
Store = Callable[[list[Any], int], Any]
Divide = Callable[[Any, list[Any]], Iterator[Pair]]
MOST_PARTS = 256
_CONSTANT = (str, int, float, bytes, bool, type(None))


def as_pair(record: Any) -> Pair:
    """native/operators.c calls this by name, for a record that is not a plain pair."""
    key, value = record
    return key, value


class _Table:
    def __init__(self) -> None:
        self._table: dict[Any, Any] = {}
        self._incomplete = False

    def __len__(self) -> int:
        return len(self._table)

    def _begin(self) -> None:
        """The table is incomplete until the caller gets to its end."""
        if self._incomplete:
            raise RuntimeError(FAILED_BEFORE)
        self._incomplete = True

    def _emptying(self) -> Iterator[Pair]:
        self._begin()
        keys, values = list(self._table), list(self._table.values())
        self._table.clear()
        return zip(_releasing(keys), _releasing(values), strict=True)


class Combiner(_Table):
    """One value a key. A `create` or `merge` of None keeps the first value as it is."""

    def __init__(
        self, create: Callable[[Any], Any] | None, merge: Callable[[Any, Any], Any] | None, /
    ) -> None:
        super().__init__()
        self._create, self._merge = create, merge
        self._failed: tuple[Any, ...] = ()

    def fill(self, pairs: Iterator[Any], /) -> None:
        self._begin()
        table, create, merge = self._table, self._create, self._merge
        for key, value in pairs:
            known = key in table
            try:
                if not known:
                    table[key] = value if create is None else create(value)
                elif merge is not None:
                    table[key] = merge(table[key], value)
            except BaseException:
                self._failed = (key,)
                raise
        self._incomplete = False

    def suspect(self, least: int, /) -> tuple[Any, ...]:
        """The key whose combiner raised, or that of the heaviest value above `least`, or ()."""
        # Not items(): CPython crashes if it cannot allocate that iterator's tuple.
        pairs = zip(self._table, self._table.values(), strict=True)
        heaviest = max(pairs, key=lambda pair: weigh(pair[1]), default=())
        return self._failed or (heaviest[:1] if weigh(heaviest[1:]) > least else ())

    def pairs(self) -> Iterator[Pair]:
        """Empties the table, in order of first appearance. It takes nothing more after that."""
        return staying_failed(self._emptying())


class Grouper(_Table):
    """The values of each key and side, in the order that they came."""

    def __init__(self, sides: int, /) -> None:
        super().__init__()
        self._sides = range(sides)

    def fill(self, pieces: Iterator[Pair], /) -> None:
        self._begin()
        for key, piece in pieces:
            self._groups(key)[piece[0]].extend(piece[1:])
        self._incomplete = False

    def refill(self, rows: list[Row], positions: bytes, /) -> bytes:
        """Adds rows. Of their positions, one int64 each, it returns those of the new keys."""
        self._begin()
        firsts = bytearray()
        for index, (key, groups) in enumerate(rows):
            if key not in self._table:
                firsts += positions[8 * index : 8 * index + 8]
            for own, more in zip(self._groups(key), groups, strict=True):
                own += more
        new, self._incomplete = bytes(firsts), False
        return new

    def rows(self, store: Store | None = None, most: int = 0, /) -> Iterator[Row]:
        """Empties the table, in order of first appearance. It takes nothing more after that.

        Each run of values in a group that weighs `most` is replaced by `store(values, weight)`.
        """
        rows = self._emptying()
        if store is not None:
            rows = ((key, tuple(_stored(own, store, most) for own in row)) for key, row in rows)
        return staying_failed(rows)

    def _groups(self, key: Any) -> tuple[list[Any], ...]:
        if key not in self._table:
            self._table[key] = tuple([] for _ in self._sides)
        groups: tuple[list[Any], ...] = self._table[key]
        return groups


def _stored(values: list[Any], store: Store, most: int) -> list[Any]:
    source, shorter = _releasing(values), []
    while (taken := take(source, most))[1] >= most:
        shorter.append(store(*taken))
    return shorter + taken[0]


def tag(records: Iterator[Any], side: int, indexed: bool, /) -> Iterator[Pair]:
    """A piece for each pair. `indexed` reads a record as stock's joins do, by [0] and [1]."""
    if indexed:
        return staying_failed((record[0], (side, record[1])) for record in records)
    return staying_failed((key, (side, value)) for key, value in records)


def while_constant(pairs: Iterator[Any], stopped: list[Any], /) -> Iterator[Pair]:
    """Yields pairs while they are safe to copy early. The first that is not goes to `stopped`.

    A safe pair is immutable, has no NaN in its key, and has at most MOST_PARTS parts.
    """
    return staying_failed(_while_constant(pairs, stopped))


def _while_constant(pairs: Iterator[Any], stopped: list[Any]) -> Iterator[Pair]:
    for pair in pairs:
        is_pair = type(pair) is tuple and len(pair) == 2
        if not is_pair or _spend(pair[1], False, _spend(pair[0], True, MOST_PARTS)) < 0:
            stopped.append(pair)
            return
        yield pair


def _spend(value: Any, is_key: bool, parts: int) -> int:
    """What is left of `parts` after the items of its tuples. Negative if it is not constant."""
    if type(value) is not tuple:
        return parts if type(value) in _CONSTANT and (not is_key or value == value) else -1
    parts -= len(value)
    for item in value:
        if parts < 0:
            break
        parts = _spend(item, is_key, parts)
    return parts


def pieces(rows: Iterator[Row], side: int, most: int, divide: Divide, /) -> Iterator[Pair]:
    """One piece a group, if it has one value, or an immutable key and weighs under `most`.

    Any other group's pieces are those of `divide(key, values)`.
    """
    return staying_failed(_pieces(rows, side, most, divide))


def _pieces(rows: Iterator[Row], side: int, most: int, divide: Divide) -> Iterator[Pair]:
    for key, groups in rows:
        if len(values := groups[side]) == 1 or (
            _spend(key, True, MOST_PARTS) >= 0 and take(iter(values), most)[1] < most
        ):
            yield key, (side, *values)
        else:
            yield from divide(key, values)


def results(rows: Iterator[Row], kind: type, single: bool, /) -> Iterator[Pair]:
    """Wraps each group in `kind`, PySpark's ResultIterable. `single` leaves out the tuple."""
    if single:
        return staying_failed((key, kind(groups[0])) for key, groups in rows)
    return staying_failed((key, tuple(map(kind, groups))) for key, groups in rows)


def join(rows: Iterator[Row], keep_left: bool, keep_right: bool, /) -> Iterator[Pair]:
    """The product of each row's two groups. A kept side with no match is paired with None."""
    return staying_failed(_products(rows, keep_left, keep_right))


def _products(rows: Iterator[Row], keep_left: bool, keep_right: bool) -> Iterator[Pair]:
    for key, (lefts, rights) in rows:
        if (len(lefts) or keep_right) and (len(rights) or keep_left):
            for left in lefts or [None]:
                for right in rights or [None]:
                    yield key, (left, right)


def scatter(
    pairs: Iterator[Any], place: Callable[[Any], Any], is_default: bool, reducers: int, most: int, /
) -> dict[int, list[Pair]]:
    """The next `most` of weight, by reducer. `is_default` says that `place` is portable_hash."""
    batches: dict[int, list[Pair]] = defaultdict(list)
    for key, value in pairs:
        batches[place(key) % reducers].append(pair := (key, value))
        most -= weigh(pair)
        if most <= 0:
            break
    return dict(batches)


def sort_plain(records: list[Any], keys: list[Any], reverse: bool, /) -> bool:
    """Sorts the records by their keys, stably, or returns False and leaves that to list.sort."""
    return False


def release(records: list[Any], /) -> Iterator[Any]:
    """The records, each of which the list lets go of as it is read."""
    return staying_failed(_releasing(records))


def _releasing(records: list[Any]) -> Iterator[Any]:
    for index, record in enumerate(records):
        records[index] = None
        yield record
