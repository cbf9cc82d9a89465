"""What a long application holds on to: 200 shuffles in a row, and a filter over a large one."""

import gc
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil

import zc_serializer
from benchmarks import harness, shuffle
from benchmarks.harness import application
from spark_itask.application import ZC

MB = 1 << 20


def _footprint(directory: str) -> dict[str, Any]:
    workers = harness.workers()
    files = [path for path in Path(directory).rglob("*") if path.suffix in (".chunk", ".spare")]
    return {
        "processes": len(workers),
        "resident_mb": sum(p.memory_info().rss for p in workers) / MB,
        "descriptors": sum(p.num_fds() for p in workers),
        "mappings": sum(len(p.memory_maps(grouped=False)) for p in workers),
        "chunk_files": len(files),
        "disk_mb": sum(path.stat().st_size for path in files if path.exists()) / MB,
    }


def soak(scale: float) -> list[dict[str, Any]]:
    """Pairs, dicts and arrays in turn. The driver collects garbage after every tenth shuffle."""
    shuffles, rows = max(int(200 * scale), 10), []
    cases = [shuffle.CASES[name] for name in ("pairs", "dicts", "arrays")]
    with (
        tempfile.TemporaryDirectory() as directory,
        application({**ZC, "spark.zc.dir": directory}) as sc,
    ):
        for done in range(1, shuffles + 1):
            case = cases[done % 3]
            assert sum(shuffle.job(case, 0.01, sc)) == case.records // 100
            if done % 10 == 0:
                gc.collect()
                sc._jvm.System.gc()
            if done % max(shuffles // 5, 1) == 0:
                rows.append({"case": "soak", "shuffles": done, **_footprint(directory)})
        assert zc_serializer.stats(sc).inline_records == 0
    return rows


def _keep_one_in_a_thousand(records: Iterable[tuple[Any, Any]]) -> Iterator[tuple[int, float]]:
    process = psutil.Process(os.getpid())
    before = process.memory_info().rss
    kept = [record for record in records if record[0] % 1000 == 0]
    yield len(kept), (process.memory_info().rss - before) / MB


def retention(scale: float) -> list[dict[str, Any]]:
    """One reducer keeps 0.1% of 12M rows, some from every segment."""
    case, rows, results = shuffle.Case(shuffle.rows, 12_000_000), [], set()
    for name, conf in {"stock": {}, **shuffle.ROUTES}.items():
        with application(conf) as sc:
            shuffled = shuffle.source(case, scale, sc).partitionBy(1)
            [(kept, growth)] = shuffled.mapPartitions(_keep_one_in_a_thousand).collect()
            size = zc_serializer.stats(sc).exchange_bytes / MB
        results.add(kept)
        rows.append(
            {"case": f"retention, {name}", "chunks_mb": size, "kept": kept, "growth_mb": growth}
        )
    assert len(results) == 1
    return rows


CASES = {"soak": soak, "retention": retention}


def run(scale: float = 1.0, only: Iterable[str] = CASES, repeats: int = 1) -> list[dict[str, Any]]:
    return [row for name in only for row in CASES[name](scale)]


if __name__ == "__main__":
    harness.main(run, CASES)
