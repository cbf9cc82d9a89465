"""The ZCOT paper's microbenchmark, with no Spark: nanoseconds to write and to read a record.

Every serializer writes batches of 4,000 to a file whose pages are cached, and reads them back into
Python records that a loop then visits. Ours also hashes each key and checks a checksum.
`compact` is the default: on these shapes `auto` picks that form for every segment.
"""

import dataclasses
import os
import pickle
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from statistics import geometric_mean
from typing import Any, NoReturn

from pyspark import cloudpickle

from benchmarks import harness
from zc_serializer.shuffle.reader import ShuffleReader
from zc_serializer.shuffle.writer import ShuffleWriter
from zc_serializer.space.route import Route
from zc_serializer.space.table import Extent
from zc_serializer.space.worker.writer import RANGE_START

RECORDS, BATCH = 200_000, 4000


@dataclasses.dataclass
class Point:
    x: float
    y: float


SHAPES: dict[str, Callable[[int], Any]] = {
    "points": lambda i: (i, (i * 0.5, i * 0.25)),
    "pairs": lambda i: (f"key{i}", i),
    "strings": lambda i: (i, f"{i:10}" * 10),
    "nested": lambda i: (i, (f"name{i}", (i * 0.5, i * 7), (f"city{i}", (i + 1, i + 2)))),
    "maps": lambda i: (i, {"name": f"name{i}", "score": i * 0.5, "rank": i}),
    "lists": lambda i: (i, [i + n for n in range(16)]),
    "instances": lambda i: (i, Point(i * 0.5, i * 0.25)),
}
IMMUTABLE = ("points", "pairs", "strings", "nested")


class File:
    """Stands in for the exchange space: one chunk, recycled, with no agent."""

    fetched_bytes = 0

    def __init__(self, fd: int, images: bool) -> None:
        self.fd, self.size, self.route = fd, 0, Route(images, True, "", 0)
        self.placed = 0  # images

    def address(self, size: int) -> int:
        self.placed += 1
        return RANGE_START + self.placed * size

    def write(self, data: Any, checksum: int = 0, aligned: bool = False) -> Extent:
        extent = Extent(0, self.size, os.pwrite(self.fd, data, self.size), checksum)
        self.size += extent.length
        return extent

    def read(self, extent: Extent) -> bytes:
        return os.pread(self.fd, extent.length, extent.offset)

    def open(self, table: bytes, extent: Extent) -> tuple[int, int]:
        return self.fd, extent.offset

    def lost(self, table: bytes, why: str) -> NoReturn:
        raise OSError(why)

    def table(self) -> bytes:
        return b""

    def prefetch(self, *_: Any) -> None:
        pass

    close = prefetch


Write = Callable[[Any, list[Any]], list[Extent]]
Read = Callable[[Any, list[Extent]], Iterable[Any]]


def _write_segments(file: Any, records: list[Any]) -> list[Extent]:
    handles = ShuffleWriter(file, 1, cloudpickle, cloudpickle.dumps).write(records, hash, True)
    return [file.write(handle) for _, handle in handles]


def _read_segments(file: Any, handles: list[Extent]) -> Iterator[Any]:
    return ShuffleReader(file, lambda counts: None).read(map(file.read, handles))


def _batched(dumps: Callable[[Any], Any], loads: Callable[[bytes], Any]) -> tuple[Write, Read]:
    def write(file: Any, records: list[Any]) -> list[Extent]:
        starts = range(0, len(records), BATCH)
        return [file.write(dumps(records[at : at + BATCH])) for at in starts]

    return write, lambda file, batches: chain.from_iterable(map(loads, map(file.read, batches)))


def _type_of(value: Any) -> Any:
    return tuple[tuple(map(_type_of, value))] if type(value) is tuple else type(value)  # type: ignore[misc]


def _msgspec(sample: Any) -> tuple[Write, Read]:
    """Given the record's type, as it needs to be to give tuples back."""
    from msgspec import msgpack

    decoder = msgpack.Decoder(list[_type_of(sample)])  # type: ignore[misc]
    return _batched(msgpack.Encoder().encode, decoder.decode)


def _pyfory(sample: Any) -> tuple[Write, Read]:
    import pyfory

    fory = pyfory.Fory(xlang=False, ref=False, strict=False)
    fory.register(Point)
    return _batched(fory.serialize, fory.deserialize)


def _arrow(sample: Any) -> tuple[Write, Read]:
    """Records are turned into columns and back, since a PySpark job needs Python records."""
    import pyarrow

    def columns(values: Any, like: Any) -> list[Any]:
        if type(like) is tuple:
            return list(chain(*map(columns, zip(*values, strict=True), like)))
        return [pyarrow.array(map(vars, values) if isinstance(like, Point) else values)]

    def records(arrays: Iterator[Any], like: Any) -> Any:
        if type(like) is tuple:
            return zip(*[records(arrays, part) for part in like], strict=True)
        values = next(arrays).to_pylist()
        return [Point(**fields) for fields in values] if isinstance(like, Point) else values

    def batch(values: Any) -> Any:
        arrays = columns(values, sample)
        return pyarrow.record_batch(arrays, [str(n) for n in range(len(arrays))])

    schema = batch([sample]).schema
    return _batched(
        lambda values: batch(values).serialize(),
        lambda data: records(iter(pyarrow.ipc.read_record_batch(data, schema).columns), sample),
    )


SERIALIZERS: dict[str, Callable[[Any], tuple[Write, Read]]] = {
    "image": lambda sample: (_write_segments, _read_segments),
    "compact": lambda sample: (_write_segments, _read_segments),
    "pickle": lambda sample: _batched(lambda batch: pickle.dumps(batch, 5), pickle.loads),
    "msgspec": _msgspec,
    "pyfory": _pyfory,
    "arrow": _arrow,
}


def _measure(name: str, records: list[Any], repeats: int) -> dict[str, float]:
    write, read = SERIALIZERS[name](records[0])
    writes, reads = [], []
    with tempfile.TemporaryFile() as opened:
        for _ in range(repeats + 1):  # the first fills the page cache
            file = File(opened.fileno(), name == "image")
            start = time.perf_counter_ns()
            written = write(file, records)
            middle = time.perf_counter_ns()
            for _ in read(file, written):
                pass
            writes.append(middle - start)
            reads.append(time.perf_counter_ns() - middle)
        if list(read(file, written)) != records:
            raise AssertionError(f"{name} changed the records")
        assert bool(file.placed) == (name == "image"), "the writer picked the other form"
    sums = {"write_ns": min(writes), "read_ns": min(reads), "bytes": file.size}
    return {figure: total / len(records) for figure, total in sums.items()}


def run(scale: float = 1.0, only: Iterable[str] = SHAPES, repeats: int = 3) -> list[dict[str, Any]]:
    """`x` is the time of the best serializer that is not ours, over this one's."""
    table = []
    for shape in only:
        records = [SHAPES[shape](i) for i in range(1000, 1000 + max(int(RECORDS * scale), 1))]
        found = {name: _measure(name, records, repeats) for name in SERIALIZERS}
        totals = {name: row["write_ns"] + row["read_ns"] for name, row in found.items()}
        best = min(totals[name] for name in list(SERIALIZERS)[2:])
        table += [
            {"shape": shape, "serializer": name, **row, "x": best / totals[name]}
            for name, row in found.items()
        ]
    return table


def with_means(scale: float, only: Iterable[str], repeats: int) -> list[dict[str, Any]]:
    table = run(scale, only, repeats)
    for name in SERIALIZERS:
        mean = geometric_mean([row["x"] for row in table if row["serializer"] == name])
        table.append({"shape": "geometric mean", "serializer": name, "x": mean})
    return table


if __name__ == "__main__":
    harness.main(with_means, SHAPES)
