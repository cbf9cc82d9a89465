"""The store's decisions, with a clock and a disk that the tests set."""

import errno
import os
import shutil
from types import SimpleNamespace

import pytest

from zc_serializer.space import chunk_file, map_outputs
from zc_serializer.space.agent.store import COMMIT_SECONDS, FULL, SPARE_SECONDS, Store
from zc_serializer.space.channel import Unavailable
from zc_serializer.space.executor_dirs import ExecutorDirs
from zc_serializer.space.plan import Plan
from zc_serializer.space.table import Chunk

MB = 1 << 20


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_LOCAL_DIRS", str(tmp_path))
    world = SimpleNamespace(now=0, free=1 << 40, released=[], crowded=[], root=tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: world)
    dirs = ExecutorDirs(Plan("test", "auto", "", (), True, 3))
    world.restart = lambda: Store(
        dirs, 256 * MB, world.released.extend, lambda: world.crowded.append(1), lambda: world.now
    )
    world.store = world.restart()
    return world


def finish(world, chunk):
    fd, _ = world.store.lease(chunk, 1)
    os.write(fd, b"x")
    chunk_file.seal(fd)
    os.close(fd)


def test_a_finished_map_waits_long_for_its_index_even_through_a_restart(world):
    finish(world, chunk := Chunk(1, 0, 1))
    store = world.restart()
    for world.now in (0, COMMIT_SECONDS - 1):
        store.sweep()
        assert not world.released
    world.now = COMMIT_SECONDS + 1
    store.sweep()
    assert world.released == [chunk] and list(world.root.rglob("*.spare"))
    world.now += SPARE_SECONDS + 1
    store.sweep()
    assert not list(world.root.rglob("*.spare"))


def test_a_committed_map_is_kept_for_ever_and_through_a_failed_listing(world, monkeypatch):
    finish(world, Chunk(1, 0, 1))
    (world.root / "3f").mkdir()
    (world.root / "3f/shuffle_4_1_0.index").touch()
    for world.now in (0, 10**6):
        world.store.sweep()

    def fail(_):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(map_outputs, "committed", fail)
    world.store.sweep()
    assert not world.released


def test_a_small_disk_gets_small_chunks_and_spark_keeps_half_of_it(world):
    world.free, taken = 64 * MB, 0
    with pytest.raises(Unavailable) as raised:
        for number in range(100):
            _, capacity = world.store.lease(Chunk(1, number, number), 1)
            taken += capacity
            world.free -= capacity
    assert 16 * MB < taken <= 32 * MB and raised.value.reason == FULL and world.crowded


def test_the_driver_is_asked_to_collect_each_time_the_chunks_double(world):
    for number in range(24):
        world.store.lease(Chunk(1, number, number), 1)
    assert len(world.crowded) == 3


def test_sparks_directory_is_not_brought_back(world):
    world.root.rmdir()
    assert world.store.problem() and not world.root.exists()


def test_a_directory_that_others_can_enter_is_not_used(world):
    finish(world, Chunk(1, 0, 1))
    next(world.root.glob("zc-*")).chmod(0o777)
    assert "not private" in world.store.problem()
