"""Input for the ITask paper's five programs, of the paper's kinds: a web graph and TPC-H."""

import heapq
import marshal
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

from benchmarks import tpch_data, web_graph
from spark_itask.cli import text_files
from spark_itask.cli.requirements import Refusal

BATCH = 500
_TPCH_SCALE = 100  # more than is ever read


def records(program: str, edges: str | Path | None, text: str | Path | None) -> Iterator[Any]:
    """What that program of benchmarks.programs takes."""
    if program == "hash join":  # orders with their line items
        orders = ((int(row[0]), 0, row[4]) for row in tpch_data.stream("orders", _TPCH_SCALE))
        items = ((order, 1, price) for order, price in _prices())
        return iter(heapq.merge(orders, items, key=itemgetter(0)))
    if program == "group-by":
        return _prices()
    found = lines(edges, text)
    if program == "heap sort":
        return ((line.rsplit(None, 1)[-1], line) for line in found)
    return enumerate(found) if program == "inverted index" else found


def _prices() -> Iterator[tuple[int, float]]:
    return ((int(row[0]), float(row[5])) for row in tpch_data.stream("lineitem", _TPCH_SCALE))


def lines(edges: str | Path | None, text: str | Path | None) -> Iterator[str]:
    if edges and text:
        raise Refusal("Give an edge list or a text, not both.")
    if not text:
        return web_graph.as_text(web_graph.read(edges) if edges else web_graph.generated())
    found = (line for file in text_files.files(text) for _, line in text_files.lines(file))
    if (first := next(found, None)) is None:
        raise Refusal(f"{text} holds no words. Give a text file, or a directory of them.")
    return chain([first], found)


class Staged:
    """The start of a stream of records, in a file, so that making them is not what gets timed."""

    def __init__(self, source: Iterator[Any], file: Path) -> None:
        self._source, self._file = source, file
        self._extents: list[tuple[int, int]] = []
        self._count = 0

    def available(self, n: int) -> int:
        """Stages `n` records, or as many as there are, and says how many."""
        with self._file.open("ab") as out:
            while self._count < n and (batch := list(islice(self._source, BATCH))):
                self._extents.append((out.tell(), out.write(marshal.dumps(batch))))
                self._count += len(batch)
        return min(n, self._count)

    def rdd(self, sc: Any, n: int, parts: int = 1) -> Any:
        """The first `n` records, to the end of their batch."""
        extents = self._extents[: -(-self.available(n) // BATCH)]
        cuts = [len(extents) * part // parts for part in range(parts + 1)]
        shares = [extents[cuts[part] : cuts[part + 1]] for part in range(parts)]
        return sc.parallelize(shares, parts).flatMap(partial(_load, str(self._file)))


def _load(file: str, extents: Sequence[tuple[int, int]]) -> Iterable[Any]:
    with open(file, "rb") as staged:
        for offset, length in extents:
            staged.seek(offset)
            yield from marshal.loads(staged.read(length))
