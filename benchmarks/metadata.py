"""The real metadata server under 1,000 simulated members, each with a connection of its own.

Every member registers and acquires ten chunks, copies from a hundred of the others', and releases
its own. The run fails if a request is lost or a chunk is handed out twice.
"""

import argparse
import resource
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from benchmarks import harness
from zc_serializer.space import rpc
from zc_serializer.space.driver.exchange_space import ExchangeSpace
from zc_serializer.space.plan import VARIABLE, AgentConfig

CHUNKS_EACH, COPIES_EACH, AT_ONCE = 10, 100, 64


def run(scale: float = 1) -> list[dict[str, Any]]:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    others = set(psutil.Process().children())
    space = ExchangeSpace({"spark.master": "local"}, lambda: None)
    try:
        (server,) = set(psutil.Process().children()) - others
        return _load(
            AgentConfig.decode(space.environment[VARIABLE]), server, int(1000 * scale) or 1
        )
    finally:
        space.stop()


def _load(config: AgentConfig, server: psutil.Process, count: int) -> list[dict[str, Any]]:
    clients = [rpc.Client(config.server, config.secret, rpc.METADATA) for _ in range(count)]
    members, rows = list(range(count)), []

    def call(method: str, member: int, **arguments: Any) -> Any:
        return clients[member].call(method, 60, wait=True, member=member, **arguments)

    def beat(member: int) -> Any:
        return call("register", member, host=f"host{member}", port=7000, process=1)

    def phase(name: str, request: Callable[[int], Any], askers: list[int]) -> list[Any]:
        before, start = sum(server.cpu_times()[:2]), time.perf_counter()
        with ThreadPoolExecutor(AT_ONCE) as pool:
            answers = list(pool.map(request, askers))
        seconds, busy = time.perf_counter() - start, sum(server.cpu_times()[:2]) - before
        rows.append(
            {
                "phase": name,
                "requests": len(askers),
                "per_second": round(len(askers) / seconds),
                "server_cpu_ms_each": round(1000 * busy / len(askers), 2),
                "server_mb": server.memory_info().rss >> 20,
            }
        )
        return answers

    beat(0)
    phase("connect and register", beat, members)
    news = phase("register again", beat, members * 3)
    assert news[-1]["members"] == count
    chunks = phase("acquire", lambda member: call("acquire", member), members * CHUNKS_EACH)
    assert {number for number, _ in chunks} == set(range(count * CHUNKS_EACH))
    step = max(1, len(chunks) // COPIES_EACH)
    copied = phase(
        "get_remote", lambda m: call("get_remote", m, chunks=chunks[m % step :: step]), members
    )
    assert all(all(answer["holders"]) for answer in copied)
    phase("release", lambda m: call("release", m, chunks=chunks[m::count]), members)
    assert not any(call("get_remote", 0, chunks=chunks[:10_000])["holders"])
    for client in clients:
        client.close()
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1)
    harness.show(run(**vars(parser.parse_args())))
