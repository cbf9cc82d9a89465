"""The ITask paper's five programs, each written naively so that it holds its whole partition."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import add, iadd, itemgetter
from typing import Any

from spark_itask import interruptible


def word_count(lines: Iterable[str]) -> Iterable[tuple[str, int]]:
    """Takes lines of text."""
    return Counter(word for line in lines for word in line.split()).items()


def heap_sort(pairs: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
    """Takes tuples, or anything else that can be compared."""
    heap: list[tuple[Any, Any]] = []
    for pair in pairs:
        heapq.heappush(heap, pair)
    while heap:
        yield heapq.heappop(heap)


def inverted_index(documents: Iterable[tuple[Any, str]]) -> Iterable[tuple[str, list[Any]]]:
    """Takes (document, text)."""
    index = defaultdict(list)
    for document, text in documents:
        for word in text.split():
            index[word].append(document)
    return index.items()


def hash_join(rows: Iterable[tuple[Any, int, Any]]) -> Iterator[tuple[Any, Any, Any]]:
    """Takes (key, side, value), where side is 0 or 1."""
    table, probes = defaultdict(list), []
    for key, side, value in rows:
        if side:
            probes.append((key, value))
        else:
            table[key].append(value)
    for key, right in probes:
        for left in table.get(key, ()):
            yield key, left, right


def group_by(rows: Iterable[tuple[Any, float]]) -> Iterator[tuple[Any, int, float]]:
    """Takes (key, number), and gives each key's count and median."""
    groups = defaultdict(list)
    for key, number in rows:
        groups[key].append(number)
    for key, numbers in groups.items():
        yield key, len(numbers), sorted(numbers)[len(numbers) // 2]


def _scrambled(n: int, part: int = 0, parts: int = 1) -> Iterator[tuple[int, int]]:
    """Each position with a number below 2**32 that no other position has."""
    return ((i, i * 2654435761 % 2**32) for i in range(n * part // parts, n * (part + 1) // parts))


def _lines(n: int, part: int = 0, parts: int = 1) -> Iterator[str]:
    """Four words a line: two common, and two rare ones that each occur about twice."""
    return (
        f"the{i % 97} of{i % 1009} w{x % n} w{x // 7 % n}" for i, x in _scrambled(n, part, parts)
    )


def _pairs(n: int, part: int = 0, parts: int = 1) -> Iterator[tuple[int, str]]:
    return ((x, f"payload-{i:012}") for i, x in _scrambled(n, part, parts))


def _documents(n: int, part: int = 0, parts: int = 1) -> Iterator[tuple[int, str]]:
    return enumerate(_lines(n, part, parts), n * part // parts)


def _two_tables(n: int, part: int = 0, parts: int = 1) -> Iterator[tuple[int, int, str]]:
    """Customers, and as many orders, each of one customer."""
    return (
        (x % (n // 2), 1, f"order-{i:012}") if i % 2 else (i // 2, 0, f"customer-{i:012}")
        for i, x in _scrambled(n, part, parts)
    )


def _measurements(n: int, part: int = 0, parts: int = 1) -> Iterator[tuple[str, float]]:
    return ((f"sensor-{x % (n // 2):012}", i * 0.5) for i, x in _scrambled(n, part, parts))


def _itself(record: Any) -> Any:
    return record


@dataclass(frozen=True)
class Program:
    function: Callable[..., Any]
    contract: dict[str, Any]
    records: Callable[..., Iterator[Any]]
    """records(n) generates n short records, and records(n, part, parts) a part of them."""
    by_hand: Callable[[Any, int], Any]
    """The same result from stock PySpark with that many partitions, as users get it today."""

    @property
    def decorated(self) -> Any:
        return interruptible(self.function, **self.contract)

    @property
    def ordered(self) -> bool:
        """Whether the order of the output is part of the result."""
        return "key" not in self.contract


def _merged_by_hand(function: Any, merge: Any) -> Callable[[Any, int], Any]:
    return lambda rdd, parts: rdd.mapPartitions(function).reduceByKey(merge, parts)


def _keyed_by_hand(function: Any) -> Callable[[Any, int], Any]:
    return lambda rdd, parts: (
        rdd.keyBy(itemgetter(0)).partitionBy(parts).values().mapPartitions(function)
    )


def _sorted_by_hand(rdd: Any, parts: int) -> Any:
    by_range = rdd.partitionBy(parts, lambda key: key * parts >> 32)
    return by_range.mapPartitions(heap_sort)


PROGRAMS = {
    "word count": Program(word_count, {"merge": add}, _lines, _merged_by_hand(word_count, add)),
    "heap sort": Program(heap_sort, {"sorted_by": _itself}, _pairs, _sorted_by_hand),
    "inverted index": Program(
        inverted_index, {"merge": iadd}, _documents, _merged_by_hand(inverted_index, iadd)
    ),
    "hash join": Program(hash_join, {"key": itemgetter(0)}, _two_tables, _keyed_by_hand(hash_join)),
    "group-by": Program(group_by, {"key": itemgetter(0)}, _measurements, _keyed_by_hand(group_by)),
}
