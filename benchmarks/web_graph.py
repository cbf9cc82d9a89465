"""The edges of a web graph: generated with a power law, or read from a user's edge list."""

import random
import re
from collections.abc import Iterable, Iterator
from itertools import count, groupby, islice
from operator import itemgetter
from pathlib import Path

from spark_itask.cli import text_files
from spark_itask.cli.requirements import Refusal

Edge = tuple[int, int]
# One kind of separator a line, so that "1,000<tab>2" is refused and not read as 1 and 0.
_EDGE = re.compile(r'"?(\d{1,30})"?(?:\s*([,;|])\s*|\s+)"?(\d{1,30})"?(?:$|(?(2)\s*\2|\s))')
_LINKS_A_LINE = 8


def generated(first_page: int = 0, step: int = 1) -> Iterator[Edge]:
    """Endless, and the same every time. Both degrees have a power law's tail.

    A page links to an earlier one with a chance that falls with that one's number, as under
    preferential attachment. So the first n edges are a graph of the same kind, for any n.
    """
    chance = random.Random(first_page)
    for page in count(first_page, step):
        for _ in range(min(int(2 * chance.paretovariate(1.7)), 1000)):
            yield page, int(page * chance.random() ** 3)


def read(path: str | Path) -> Iterator[Edge]:
    """Two page numbers a line. A header, comments (# or %) and further columns are left out."""
    empty = True
    for file in text_files.files(path):
        rows = (row for row in text_files.lines(file) if row[1].strip(',;|" \t')[:1] not in "#%")
        for index, (number, line) in enumerate(rows):
            if edge := _EDGE.match(line):
                empty = False
                yield int(edge[1]), int(edge[3])
            elif index or re.match(r'"?[-+]?\d', line):
                raise Refusal(
                    f"{file}, line {number}: {line[:60]!r} is not an edge. Give two page numbers "
                    "a line, and start any other line with #."
                )
    if empty:
        raise Refusal(f"{path} holds no edges. Give two page numbers a line.")


def as_text(edges: Iterable[Edge]) -> Iterator[str]:
    """Lines of a page and the pages that it links to."""
    for page, own in groupby(edges, itemgetter(0)):
        links = (f"p{target}" for _, target in own)
        while some := " ".join(islice(links, _LINKS_A_LINE)):
            yield f"p{page} {some}"
