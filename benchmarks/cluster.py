"""Whole `partitionBy` jobs on two executors that share no directory. It needs root.

The cases named for a record shape compare `auto` with stock. Those named for a link speed run each
shape, at a quarter of the size, by each route: they show where the routes cross, and whether
`auto` keeps up with the better one.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import zc_serializer
from benchmarks import harness, shuffle
from benchmarks.harness import application
from benchmarks.two_hosts import Cluster, two_hosts
from spark_itask.application import ZC

SHAPES = {name: shuffle.CASES[name] for name in ("pairs", "rows", "arrays", "noise")}
LINKS = {"unlimited": None, "2500mbit": 2500, "1000mbit": 1000, "250mbit": 250}


def run(
    scale: float = 1.0, only: Iterable[str] = (*SHAPES, *LINKS), repeats: int = 3
) -> list[dict[str, Any]]:
    shapes, links = ([name for name in only if name in kind] for kind in (SHAPES, LINKS))
    with two_hosts() as cluster:
        compare = partial(_compare, cluster, repeats=repeats)
        rows = compare({"auto": ZC}, [("unlimited", shape) for shape in shapes], scale)
        cases = [(link, shape) for link in links for shape in SHAPES]
        return rows + compare({"auto": ZC} | shuffle.ROUTES, cases, scale / 4)


def _compare(
    cluster: Cluster,
    routes: dict[str, dict[str, str]],
    cases: list[tuple[str, str]],
    scale: float,
    repeats: int,
) -> list[dict[str, Any]]:
    if not cases:
        return []
    stock = _time(cluster, {}, cases, scale, repeats)
    rows: list[dict[str, Any]] = [
        {"link": link, "shape": shape, "stock_s": timing.seconds, "stock_link_mb": timing.seen}
        for (link, shape), timing in zip(cases, stock, strict=True)
    ]
    for route, conf in routes.items():
        timings = _time(cluster, conf, cases, scale, repeats)
        for row, base, timing in zip(rows, stock, timings, strict=True):
            row[f"{route}_x"] = harness.speedup(base, timing)
            row[f"{route}_link_mb"] = timing.seen
    return rows


def _time(
    cluster: Cluster, conf: dict[str, str], cases: list[tuple[str, str]], scale: float, repeats: int
) -> list[harness.Timing]:
    """All in one application, since executors take long to start. `seen` is the megabytes sent."""
    timings = []
    cluster.limit(None)
    with application(cluster.conf | conf, cluster.master) as sc:
        # Compares the contents of a small shuffle of each shape, which also warms the executors.
        shapes = dict.fromkeys(shape for _, shape in cases)
        contents = {shape: shuffle.verify(SHAPES[shape], scale / 4, sc) for shape in shapes}
        for link, shape in cases:
            cluster.limit(LINKS[link])
            sent, work = cluster.sent_bytes(), partial(shuffle.job, SHAPES[shape], scale, sc)
            timing = harness.timed(work, repeats, partial(harness.drop_shuffles, sc))
            megabytes = (cluster.sent_bytes() - sent) // repeats >> 20
            harness.drop_shuffles(sc)
            timings.append(replace(timing, result=(timing.result, contents[shape]), seen=megabytes))
        stats = zc_serializer.stats(sc)
        assert bool(stats.inline_records or stats.exchange_records) == bool(conf), stats
        if conf == shuffle.ROUTES["exchange"]:
            assert stats.fetched_bytes and not stats.inline_records, stats
    return timings


if __name__ == "__main__":
    harness.main(run, [*SHAPES, *LINKS])
