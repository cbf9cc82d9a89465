"""Writer, reader, agent and supervisor together, as on local[N]."""

import mmap
import os
import stat
import subprocess
import sys
import threading
from contextlib import closing, suppress

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.waiting import eventually
from tests.zc_serializer.space.rig import Executor, ended, get, put, rig
from zc_serializer.space import route
from zc_serializer.space.channel import Request, Unavailable
from zc_serializer.space.driver.metadata import Metadata
from zc_serializer.space.driver.metadata_server import serve
from zc_serializer.space.launch import start_supervisor
from zc_serializer.space.plan import VARIABLE, AgentConfig
from zc_serializer.space.worker.diagnosis import diagnose
from zc_serializer.space.worker.reader import ChunkLost
from zc_serializer.space.worker.writer import RANGE_SIZE, RANGE_START

MB = 1 << 20
SMALL_CHUNKS = {"spark.zc.chunkSize": "1m"}


@pytest.fixture
def executor(tmp_path):
    with rig(tmp_path, SMALL_CHUNKS) as (_, executor):
        yield executor


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from([0, 1, 4095, 70_000, MB, 3 * MB]), st.booleans())))
def test_what_is_written_is_read(executor, writes):
    writer, reader = executor.writer(1), executor.reader()
    payloads = [os.urandom(size) for size, _ in writes]
    extents = [put(writer, data, on) for data, (_, on) in zip(payloads, writes, strict=True)]
    assert [writer.read(extent) for extent in extents] == payloads
    assert [get(reader, writer.table(), extent) for extent in extents] == payloads
    assert not any(
        on and e.offset % mmap.PAGESIZE for e, (_, on) in zip(extents, writes, strict=True)
    )
    assert reader.fetched_bytes == 0
    reader.close()
    writer.close(False)


def test_two_tasks_lay_segments_out_for_different_addresses(executor):
    writers = [executor.writer(attempt) for attempt in (1, 2)]
    first, second = ({writer.address(70_000) for _ in range(40)} for writer in writers)
    assert len(first) > 10 and not first & second
    assert all(
        RANGE_START <= a < RANGE_START + RANGE_SIZE and a % 4096 == 0 for a in first | second
    )


def test_a_chunk_is_recycled_when_its_shuffle_is_cleaned(executor):
    table, (extent,), index = executor.run_map(1, b"a" * MB)
    _, _, kept = executor.run_map(2, b"b")
    inode = executor.files()[0].stat().st_ino
    index.unlink()
    eventually(lambda: executor.files("*.spare"))
    new_table, (new,), _ = executor.run_map(4, b"c" * 10)
    assert executor.files()[-1].stat().st_ino == inode
    eventually(lambda: executor.files()[-1].stat().st_size == 10)
    assert get(executor.reader(), new_table, new) == b"c" * 10
    with pytest.raises(ChunkLost, match="gone"):
        executor.reader().open(table, extent)
    assert kept.exists()


def test_a_mapped_chunk_is_not_recycled(executor):
    table, (extent,), index = executor.run_map(1, b"a" * 8192, aligned=True)
    reader = executor.reader()
    fd, offset = reader.open(table, extent)
    mapping = mmap.mmap(fd, extent.length, mmap.MAP_PRIVATE, offset=offset)
    reader.close()
    index.unlink()
    eventually(lambda: not executor.files("1-*"))
    executor.run_map(4, b"c" * 8192)
    assert mapping[:] == b"a" * 8192


def test_a_failed_task_gives_its_chunks_back_and_a_running_one_keeps_them(executor):
    running, failed = executor.writer(1), executor.writer(2)
    extents = [put(running, b"r" * MB) for _ in range(3)]
    put(failed, b"f")
    failed.close(False)
    eventually(lambda: not executor.files("2-*.chunk"))
    assert [running.read(extent) for extent in extents] == [b"r" * MB] * 3


def test_agent_killed_during_the_write(executor):
    old_table, (old,), index = executor.run_map(1, b"old")
    writer = executor.writer(2)
    extents = [put(writer, b"a" * MB)]
    executor.agent().kill()
    extents.append(put(writer, b"b" * MB))
    writer.close(True)
    reader = executor.reader()
    assert [get(reader, writer.table(), extent)[:1] for extent in extents] == [b"a", b"b"]
    assert get(reader, old_table, old) == b"old"
    index.unlink()
    eventually(lambda: not executor.files("1-*.chunk"))


def test_a_request_waits_for_room_in_the_agents_backlog(executor):
    executor.ask("view")
    (agent := executor.agent()).suspend()
    eventually(lambda: agent.status() == psutil.STATUS_STOPPED)
    while (request := Request(executor.dirs, "finish", lengths=[]))._socket:
        request.close()
    threading.Timer(0.2, agent.resume).start()
    assert request.answer(20) == (None, -1)


def test_supervisor_killed(executor):
    table, (extent,), _ = executor.run_map(1, b"old")
    successor = executor.agent()
    executor.supervisor.kill()
    eventually(successor.children)
    executor.run_map(2, b"new")
    assert get(executor.reader(), table, extent) == b"old"
    executor.kill()
    eventually(lambda: ended(successor))
    assert not os.path.exists(executor.dirs.path)


def test_an_executor_elects_one_supervisor(executor):
    with executor.inside():
        assert start_supervisor(executor.config.encode(), executor.jvm.pid) is None


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 5)])
def test_a_lost_chunk_takes_only_its_maps_shuffle_files_with_it(executor, damage):
    table, (extent,), index = executor.run_map(1, b"0123456789")
    _, _, other = executor.run_map(11, b"x")
    os.chmod(chunk := executor.files("1-*")[0], 0o600)
    damage(chunk)
    with pytest.raises(ChunkLost, match=r"map task 1 is lost.*run the action again"):
        executor.reader().open(table, extent)
    assert not index.exists() and other.exists()


def test_metadata_server_gone(executor):
    table, (extent,), _ = executor.run_map(1, b"kept")
    executor.space._server.kill()
    executor.space._server.wait()
    writer = executor.writer(2)
    assert writer.address(100) % 4096 == 0
    with pytest.raises(Unavailable) as raised:
        put(writer, b"x")
    assert raised.value.reason == route.NO_SERVER
    assert get(executor.reader(), table, extent) == b"kept"


def test_a_used_up_exchange_space_refuses_until_a_shuffle_is_dropped(tmp_path):
    with rig(tmp_path, executors=0) as (space,):
        space._server.kill()
        space._server.wait()
        config = AgentConfig.decode(space.environment[VARIABLE])
        server = serve(Metadata(lambda *_: None, chunks=1), config.secret)
        assert server.start("127.0.0.1", [int(config.server.rpartition(":")[2])])
        with closing(Executor(space, tmp_path / "blockmgr")) as executor:
            _, _, index = executor.run_map(1, b"x")
            with pytest.raises(Unavailable, match="used up"):
                put(executor.writer(2), b"y")
            index.unlink()

            def written():
                with suppress(Unavailable):
                    return put(executor.writer(3), b"z")

            eventually(written)
        server.stop()


def test_an_unwritable_directory_is_named_as_the_reason(tmp_path):
    (tmp_path / "file").touch()
    with rig(tmp_path, {"spark.zc.dir": f"{tmp_path}/file/chunks"}) as (space, executor):
        with pytest.raises(Unavailable, match=r"Not a directory.*spark\.zc\.dir"):
            put(executor.writer(1), b"x")
        with executor.inside():
            assert "spark.zc.dir" in diagnose(space.plan)["problem"]


def test_chunks_spread_over_directories_and_are_private(tmp_path):
    conf = {**SMALL_CHUNKS, "spark.zc.dir": f"{tmp_path}/a, {tmp_path}/b"}
    with rig(tmp_path, conf) as (_, executor):
        table, extents, _ = executor.run_map(1, b"a" * MB, b"b" * MB)
        assert [get(executor.reader(), table, extent)[:1] for extent in extents] == [b"a", b"b"]
        assert len({path.parent for path in executor.files()}) == 2
        for path in [executor.dirs.path, *executor.dirs.chunk_dirs, *executor.files()]:
            assert stat.S_IMODE(os.stat(path).st_mode) & 0o077 == 0


@pytest.mark.parametrize("end", ["stop", "executor killed"])
def test_nothing_is_left(tmp_path, end):
    with rig(tmp_path, {"spark.zc.dir": f"{tmp_path}/chunks"}) as (space, executor):
        executor.run_map(1, b"x")
        processes = [executor.supervisor, executor.agent()]
        if end == "stop":
            processes.append(psutil.Process(space._server.pid))
            space.stop()
        else:
            executor.kill()
            eventually(lambda: ended(executor.supervisor))
        assert all(map(ended, processes))
        assert not list(tmp_path.rglob("zc-*"))


def test_workers_stay_light():
    code = "import sys, zc_serializer.space.launch; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"grpc", "pyarrow", "numpy", "psutil"} & set(loaded)
