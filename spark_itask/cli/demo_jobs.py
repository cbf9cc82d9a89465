"""The demo's jobs. Each takes an RDD of lines, every one with its number as its first word."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import add, iadd
from typing import Any

from spark_itask import interruptible

Posting = tuple[int, int]  # a line, and a place in it


def _postings(line: str) -> Iterator[tuple[str, Posting]]:
    first, *words = line.split()
    number = int(first)
    return ((word, (number, place)) for place, word in enumerate(words))


def _digest(index: Any) -> tuple[int, int]:
    """The words, and a hash of each with its postings, whatever their order."""
    hashes = index.map(lambda entry: (1, hash((entry[0], sum(map(hash, entry[1]))))))
    words, total = hashes.fold((0, 0), lambda a, b: (a[0] + b[0], a[1] + b[1]))
    return words, total


def word_count(lines: Any) -> Any:
    words = lines.flatMap(lambda line: line.split()[1:])
    return words.map(lambda word: (word, 1)).reduceByKey(add).collectAsMap()


def inverted_index(lines: Any) -> Any:
    return _digest(lines.flatMap(_postings).groupByKey())


def index_partition(lines: Iterable[str]) -> Iterable[tuple[str, list[Posting]]]:
    index = defaultdict(list)
    for line in lines:
        for word, posting in _postings(line):
            index[word].append(posting)
    return index.items()


def index_in_memory(lines: Any, decorated: bool) -> Any:
    function = interruptible(index_partition, merge=iadd) if decorated else index_partition
    return _digest(lines.coalesce(1).mapPartitions(function))
