"""The daemon's and its workers' memory, from fixture files."""

import mmap
import os

import pytest

from spark_itask.runtime.daemon_memory import daemon_memory

DAEMON = os.getppid()


@pytest.fixture
def proc(tmp_path):
    files = {
        "self/cmdline": "python\0-m\0pyspark.daemon\0",
        f"{DAEMON}/cmdline": "python\0-m\0pyspark.daemon\0",
        f"{DAEMON}/task/{DAEMON}/children": f"{DAEMON + 1} {DAEMON + 2} ",
        f"{DAEMON}/statm": "900 50 10 1 0 70 0\n",
        f"{DAEMON + 2}/statm": "900 80 5 1 0 70 0\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def test_mapped_files_and_a_worker_that_has_ended_do_not_count(proc):
    assert daemon_memory(proc) == {DAEMON: 40 * mmap.PAGESIZE, DAEMON + 2: 75 * mmap.PAGESIZE}


def test_a_jvm_is_no_daemon(proc):
    (proc / f"{DAEMON}/cmdline").write_text("java\0")
    assert daemon_memory(proc) == {}


def test_a_kernel_that_lists_no_children(proc):
    (proc / f"{DAEMON}/task/{DAEMON}/children").unlink()
    assert daemon_memory(proc) == {}
