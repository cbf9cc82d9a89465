"""The driver gives out the metadata server's address only once the server listens there."""

import os
import socket

import psutil
import pytest

from _spark_plugin.settings import PluginWarning
from tests.zc_serializer.space.rig import APART, get, rig
from zc_serializer.space.driver import exchange_space
from zc_serializer.space.worker.writer import ChunkWriter


@pytest.fixture
def server_runs_first(tmp_path, monkeypatch):
    """Takes a statement, which the server's interpreter runs as a site's start-up code."""

    def install(statement):
        (tmp_path / "sitecustomize.py").write_text(
            f"import os, sys, time\nif 'metadata_server' in str(sys.orig_argv): {statement}"
        )
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    return install


@pytest.fixture
def taken():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield str(listener.getsockname()[1])


def refusal(conf):
    """Why shuffles go inline. The driver has warned of it, and has left no process."""
    before = set(psutil.Process().children())
    with pytest.warns(PluginWarning, match="Shuffles go inline") as warned:
        space = exchange_space.ExchangeSpace({**APART, **conf}, lambda: None)
    writer = ChunkWriter(space.plan, 1, 4)
    assert not (not writer.route.reason or writer.route.blobs or space.environment)
    assert writer.route.reason in str(warned[0].message)
    assert set(psutil.Process().children()) <= before
    return writer.route.reason


def test_an_agent_cannot_take_a_slow_servers_port(tmp_path, server_runs_first, taken):
    server_runs_first("time.sleep(1)")
    conf = {**APART, "spark.zc.port": taken, "spark.zc.driver.port": taken}
    with rig(tmp_path, conf) as (_, executor):
        assert executor.ask("describe")["address"] != executor.config.server
        table, (extent,), _ = executor.run_map(1, b"x")
        assert get(executor.reader(), table, extent) == b"x"


def test_what_start_up_code_prints_is_ignored(tmp_path, server_runs_first):
    server_runs_first("os.write(1, b'Welcome\\n\\xff and no line end')")
    with rig(tmp_path) as (_, executor):
        table, (extent,), _ = executor.run_map(1, b"x")
        assert get(executor.reader(), table, extent) == b"x"


def test_no_free_port(taken):
    reason = refusal({"spark.zc.driver.port": taken, "spark.port.maxRetries": "0"})
    assert "no port is free on 127.0.0.1; check spark.zc.driver.port" in reason


def test_a_server_that_ends(server_runs_first):
    server_runs_first("sys.modules['grpc'] = None")
    assert "it ended" in refusal({})


def test_a_server_that_hangs(server_runs_first, monkeypatch):
    server_runs_first("time.sleep(60)")
    monkeypatch.setattr(exchange_space, "_START_SECONDS", 0.2)
    assert "it took over 0.2 s" in refusal({})
