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
_PAGE = r'"?(\d{1,30})(?:\.0)?"?'
# One kind of separator a line, so that "1,000<tab>2" is refused and not read as 1 and 0.
_EDGE = re.compile(rf"{_PAGE}(?:\s*([,;|])\s*|\s+){_PAGE}(?:$|(?(2)\s*\2|\s))")
_NUMBER = re.compile(r"\b\d")
_TARGET_FIRST = re.compile(r'"?(target|to|dst|destination)(?![a-z])', re.IGNORECASE)
# Like a comment or an edge: SNAP's header reversed, a spreadsheet's error, an unquoted 1,000.
_MISLEADING = re.compile(
    r"#\s*ToNodeId|#(?:REF!|N/A|VALUE!|DIV/0!|NAME\?|NUM!)|\d+,(?:\d+,0\d\d|0\d\d,\d+)\b"
)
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
        in_header = True
        for number, line in text_files.lines(file):
            if _MISLEADING.match(line):
                raise Refusal(
                    f"{file}, line {number}: {line[:60]!r} could be misread. Give two page numbers "
                    "a line, the source first, with no commas or leading zeros in them."
                )
            if line.strip(',;|" \t')[:1] in ("", "#", "%"):
                continue
            if edge := _EDGE.match(line):
                empty = in_header = False
                yield int(edge[1]), int(edge[3])
            elif not in_header or _NUMBER.search(line) or _TARGET_FIRST.match(line):
                raise Refusal(
                    f"{file}, line {number}: {line[:60]!r} is not an edge. Give two page numbers "
                    "a line, the source first, and start any other line with #."
                )
    if empty:
        raise Refusal(f"{path} holds no edges. Give two page numbers a line.")


def as_text(edges: Iterable[Edge]) -> Iterator[str]:
    """Lines of a page and the pages that it links to."""
    for page, own in groupby(edges, itemgetter(0)):
        links = (f"p{target}" for _, target in own)
        while some := " ".join(islice(links, _LINKS_A_LINE)):
            yield f"p{page} {some}"
