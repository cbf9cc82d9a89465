"""Agents together: sharing, fetching, and the faults that strike between them."""

import errno
import json
import mmap
import os
import socket
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from _spark_plugin.settings import PluginWarning
from tests.waiting import eventually
from tests.zc_serializer.space.rig import APART, CLUSTER, ended, get, rig
from zc_serializer.space import route, rpc
from zc_serializer.space.agent.copies import Copies
from zc_serializer.space.agent.membership import BLOCKED
from zc_serializer.space.agent.transport import Peer
from zc_serializer.space.table import Table
from zc_serializer.space.worker import prefetch
from zc_serializer.space.worker.diagnosis import diagnose
from zc_serializer.space.worker.reader import ChunkLost

MB = 1 << 20
TWO_HOSTS = ["a", "b"]


@pytest.fixture
def pair(tmp_path):
    with rig(tmp_path, {**APART, "spark.zc.chunkSize": "4m"}, 2, TWO_HOSTS) as (_, owner, other):
        yield owner, other


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """An owner, another executor, and a map's table, extents and payloads."""
    conf = {**APART, "spark.zc.chunkSize": "4m"}
    with rig(tmp_path_factory.mktemp("space"), conf, 2, TWO_HOSTS) as (_, owner, other):
        payloads = [os.urandom(size) for size in [0, 1, 5000, 4096, MB + 1, 70_000] * 8 + [9 * MB]]
        table, extents, _ = owner.run_map(1, *payloads)
        yield owner, other, table, extents, payloads


def test_executors_on_one_host_share_files(tmp_path):
    with rig(tmp_path, CLUSTER, 2, ["a", "a"]) as (_, owner, other):
        table, (extent,), index = owner.run_map(1, b"shared")
        reader = other.reader()
        reader.prefetch(table, [extent])
        fd, _ = reader.open(table, extent)
        assert os.fstat(fd).st_ino == owner.files()[0].stat().st_ino
        assert reader.fetched_bytes == 0 and not other.writer(2).route.reason
        with pytest.raises(ChunkLost, match="its checksum is wrong"):
            reader.lost(table, "its checksum is wrong")
        assert not index.exists()


@pytest.mark.slow(in_ci=True)
@settings(max_examples=30)
@given(st.lists(st.tuples(st.booleans(), st.lists(st.integers(0, 48), max_size=20)), max_size=8))
def test_any_order_of_hints_and_reads(served, steps):
    _, other, table, extents, payloads = served
    descriptors, reader = psutil.Process().num_fds(), other.reader()
    for hint, chosen in steps:
        if hint:
            reader.prefetch(table, [extents[i] for i in chosen])
        else:
            assert all(get(reader, table, extents[i]) == payloads[i] for i in chosen)
    reader.close()
    assert psutil.Process().num_fds() == descriptors


def test_a_reducer_fetches_only_its_own_extents_and_each_once(served):
    _, other, table, extents, payloads = served
    reader = other.reader()
    reader.prefetch(table, extents[2::3])
    assert [get(reader, table, extent) for extent in extents[2::3] * 2] == payloads[2::3] * 2
    assert reader.fetched_bytes == sum(map(len, payloads[2::3]))


@pytest.mark.slow(in_ci=True)
def test_bytes_in_flight_are_bounded_and_mapped_copies_stay(pair):
    owner, other = pair
    payloads = [bytes([i]) * (MB - 5) for i in range(120)]
    table, extents, _ = owner.run_map(1, *payloads, aligned=True)
    reader = other.reader()
    reader.prefetch(table, extents)
    agent = other.agent()
    eventually(lambda: agent.io_counters().write_chars > prefetch.WINDOW_BYTES - 4 * MB)
    time.sleep(0.5)
    assert agent.io_counters().write_chars < prefetch.WINDOW_BYTES + 4 * MB
    fd, offset = reader.open(table, extents[1])
    mapping = mmap.mmap(fd, extents[1].length, mmap.MAP_PRIVATE, offset=offset)
    assert [get(reader, table, extent) for extent in extents] == payloads
    assert mapping[:] == payloads[1]


@pytest.mark.slow(in_ci=True)
def test_extents_that_are_never_opened_do_not_stop_prefetching(pair):
    owner, other = pair
    table, extents, _ = owner.run_map(1, *[bytes([i]) * MB for i in range(30)])
    reader = other.reader()
    for extent in extents:
        reader.prefetch(table, [extent])
    for extent in extents[10:24]:
        reader.open(table, extent)
    chunk = Table.decode(table).chunks[extents[24].chunk]
    assert reader._prefetcher._groups[chunk, extents[24].offset, MB].request
    assert get(reader, table, extents[0]) == bytes(MB)


@pytest.mark.slow(in_ci=True)
def test_the_server_knows_who_holds_copies(pair):
    owner, other = pair
    table, (extent,), _ = owner.run_map(1, b"x")
    get(other.reader(), table, extent)
    server = rpc.Client(owner.config.server, owner.config.secret, rpc.METADATA)
    asking = {"member": owner.dirs.member, "chunks": [Table.decode(table).chunks[0][1:]]}
    eventually(lambda: server.call("get_remote", 5, **asking)["holders"] == [2])


def test_copies_go_to_memory_when_the_disk_is_full(tmp_path):
    def fill(fd):
        if "memfd" not in os.readlink(f"/proc/self/fd/{fd}"):
            raise OSError(errno.ENOSPC, "No space left on device")
        os.write(fd, b"fetched")

    assert os.read(Copies([str(tmp_path)]).make(set(), fill), 10) == b"fetched"


@pytest.mark.slow(in_ci=True)
@pytest.mark.parametrize("victim", [0, 1], ids=["owner's", "reader's"])
def test_agent_killed_during_fetch(pair, victim):
    owner, other = pair
    payloads = [bytes([i]) * MB for i in range(80)]
    table, extents, index = owner.run_map(1, *payloads)
    reader = other.reader()
    reader.prefetch(table, extents)
    pair[victim].agent().kill()
    assert [get(reader, table, extent) for extent in extents] == payloads
    assert index.exists()


@pytest.mark.slow(in_ci=True)
def test_a_busy_server_is_waited_for_and_still_answers_probes():
    turn = threading.Event()

    def read():
        turn.wait(20)
        yield b"late"

    server = rpc.Server("secret", "owner", {"hello": lambda: "here"}, {"read": read}, threads=1)
    client = rpc.Client(f"127.0.0.1:{server.start('127.0.0.1', [0])}", "secret", "owner", 1)
    with ThreadPoolExecutor(2) as pool:
        reads = [pool.submit(list, client.stream("read", 20)) for _ in range(2)]
        time.sleep(2)
        try:
            assert client.call("hello", 5) == "here"
        finally:
            turn.set()
        assert [future.result() for future in reads] == [[b"late"]] * 2
    server.stop()


def test_a_silent_owner_is_given_up_long_before_a_busy_one(served, tmp_path):
    owner, _, table, _, _ = served
    decoded, agent = Table.decode(table), owner.agent()
    peer, ranges = Peer(decoded.owner, owner.config.secret, 0.5), [(decoded.chunks[0], 0, 1)]
    with (tmp_path / "copy").open("wb") as copy:
        peer.read(ranges, copy.fileno(), 60)
        agent.suspend()
        try:
            for _ in ("connected", "connecting"):
                start = time.monotonic()
                with pytest.raises(rpc.Unreachable):
                    peer.read(ranges, copy.fileno(), 60)
                assert time.monotonic() - start < 10
        finally:
            agent.resume()


@pytest.mark.slow(in_ci=True)
def test_an_owner_that_comes_back_on_another_port_is_found(pair):
    owner, other = pair
    table, (extent,), _ = owner.run_map(1, b"moved")
    Path(owner.dirs.path, "port").unlink()
    owner.agent().kill()
    assert get(other.reader(), table, extent) == b"moved"


def test_metadata_server_gone_between_the_stages(pair):
    owner, other = pair
    table, (extent,), _ = owner.run_map(1, b"kept")
    owner.space._server.kill()
    assert get(other.reader(), table, extent) == b"kept"
    eventually(lambda: owner.writer(2).route.reason == route.NO_SERVER)


def test_chunk_deleted_between_the_stages(pair):
    owner, other = pair
    table, (extent,), index = owner.run_map(1, b"x")
    _, _, unharmed = owner.run_map(2, b"y")
    owner.files("1-*")[0].unlink()
    with pytest.raises(ChunkLost, match=r"map task 1 on 127\.0\.0\.1 is lost.*gone"):
        other.reader().open(table, extent)
    assert not index.exists() and unharmed.exists()


@pytest.mark.slow(in_ci=True)
def test_executor_killed_between_the_stages(pair):
    owner, other = pair
    table, (extent,), index = owner.run_map(1, b"x")
    owner.kill()
    eventually(lambda: ended(owner.supervisor))
    assert not index.exists()
    with pytest.raises(ChunkLost, match="does not answer"):
        other.reader().open(table, extent)


def test_an_agent_that_cannot_start_again_costs_only_its_maps(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with rig(tmp_path, APART) as (_, owner):
        _, _, index = owner.run_map(1, b"x")
        without_chunks = owner.commit(2)
        (tmp_path / "grpc.py").write_text("raise ImportError")
        owner.agent().kill()
        eventually(lambda: not index.exists())
        assert without_chunks.exists() and owner.writer(3).route.reason == route.NO_AGENT


@pytest.mark.slow(in_ci=True)
def test_a_blocked_port_is_found_and_word_of_a_loss_still_gets_through(pair):
    owner, other = pair
    _, _, index = owner.run_map(1, b"x")
    eventually(lambda: other.writer(2).route.blobs)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        warnings.catch_warnings(record=True) as w,
    ):
        warnings.simplefilter("always", PluginWarning)
        # What a firewall does: the owner is alive and beats, but its address leads nowhere.
        port = silent.getsockname()[1]
        server = rpc.Client(owner.config.server, owner.config.secret, rpc.METADATA)
        beat = {"member": 7, "host": "127.0.0.1", "port": port, "process": 1}
        eventually(lambda: server.call("register", 5, **beat)["blocked"])
        eventually(
            lambda: not (writer := other.writer(2)).route.blobs and writer.route.reason == BLOCKED
        )
        eventually(lambda: server.call("register", 5, **beat) and w)
        with other.inside():
            report = diagnose(other.space.plan)
        assert report["problem"] == BLOCKED and report["unreachable"] == [f"127.0.0.1:{port}"]
        assert len(w) == 1 and f"port {port}" in str(w[0].message)
        assert server.call("release", 5, member=7, lost=[owner.dirs.member, 1])
        eventually(lambda: not index.exists())
    eventually(lambda: other.writer(2).route.blobs)  # a dead member blocks nothing


def test_an_executor_that_joins_from_another_host_ends_images_before_it_is_probed(tmp_path):
    with rig(tmp_path, CLUSTER, 1, ["a"]) as (_, executor):
        eventually(lambda: not executor.writer(1).route.reason)
        server = rpc.Client(executor.config.server, executor.config.secret, rpc.METADATA)
        with socket.create_server(("127.0.0.1", 0)) as silent:
            port = silent.getsockname()[1]
            server.call("register", 5, member=7, host="localhost", port=port, process=1)
            eventually(lambda: route.View(*executor.ask("view")).members == 2)
            assert not executor.writer(2).route.blobs


def test_an_agent_without_a_port_writes_no_chunk(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = {"spark.zc.port": str(taken.getsockname()[1]), "spark.port.maxRetries": "0"}
        with rig(tmp_path, {**CLUSTER, **ports}, 1, ["a"]) as (_, executor):
            assert executor.writer(1).route.reason == route.NO_PORT


@pytest.mark.slow(in_ci=True)
def test_ports_can_be_set_and_two_applications_never_meet(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        first = taken.getsockname()[1]
        conf = {**APART, "spark.zc.port": str(first), "spark.zc.driver.port": str(first)}
        with rig(tmp_path, conf) as (_, one), rig(tmp_path, conf) as (_, two):
            table, (extent,), index = one.run_map(1, b"private")
            addresses = [e.config.server for e in (one, two)]
            addresses += [e.ask("describe")["address"] for e in (one, two)]
            ports = {int(address.rpartition(":")[2]) for address in addresses}
            assert len(ports) == 4 and all(first < port <= first + 16 for port in ports)
            for server in (one.agent(), psutil.Process(one.space._server.pid)):
                listening = [c.laddr.ip for c in server.net_connections() if c.status == "LISTEN"]
                assert [ip.removeprefix("::ffff:") for ip in listening] == ["127.0.0.1"]
            with pytest.raises(ChunkLost, match="secret"):
                two.reader().open(table, extent)
            assert index.exists()


def test_the_secret_is_on_no_command_line_and_not_in_the_plan(served):
    owner = served[0]
    processes = [owner.supervisor, owner.agent(), psutil.Process(owner.space._server.pid)]
    shown = [process.cmdline() for process in processes], owner.space.plan, owner.config
    assert owner.config.secret not in repr(shown)


def _range(chunk=None, offset=0, length=1):
    return lambda own: json.dumps({"ranges": [[chunk or own, offset, length]]}).encode()


@pytest.mark.parametrize(
    ("secret", "body", "code"),
    [
        (None, _range(), "UNAUTHENTICATED"),
        ("wrong", _range(), "UNAUTHENTICATED"),
        ("", _range(chunk=[9, 9, 9]), "NOT_FOUND"),
        ("", _range(length=1 << 40), "NOT_FOUND"),
        ("", _range(offset=-1), "INVALID_ARGUMENT"),
        ("", _range(chunk=["../port", 0, 0]), "INVALID_ARGUMENT"),
        ("", lambda own: json.dumps({"ranges": [[own, 0, 1]] * 600}).encode(), "INVALID_ARGUMENT"),
        ("", lambda own: b"\xff not JSON", "INVALID_ARGUMENT"),
        ("", lambda own: b"[" * 100_000, "INVALID_ARGUMENT"),
        ("", lambda own: b" " * MB, "RESOURCE_EXHAUSTED INTERNAL"),
    ],
)
def test_a_bad_request_is_refused_and_the_agent_goes_on(served, secret, body, code):
    owner, other, table, extents, payloads = served
    agent, decoded = owner.agent(), Table.decode(table)
    token = rpc.token(secret or owner.config.secret, str(decoded.owner.member))
    headers = () if secret is None else [("zc-token", token)]
    address = f"127.0.0.1:{decoded.owner.port}"
    with (
        grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel,
        pytest.raises(grpc.RpcError) as refused,
    ):
        list(channel.unary_stream("/zc/read")(body(decoded.chunks[0]), 10, headers))
    assert refused.value.code().name in code.split()
    assert get(other.reader(), table, extents[2]) == payloads[2] and owner.agent() == agent


@pytest.mark.parametrize("method", ["register", "acquire", "get_remote", "release"])
def test_the_metadata_server_wants_the_secret(served, method):
    with pytest.raises(rpc.Unreachable, match="secret"):
        rpc.Client(served[0].config.server, "wrong", rpc.METADATA).call(method, 10, member=1)
