"""An executor's processes and what each limit leaves them, from fixture files."""

import mmap
import shutil
from unittest import mock

import pytest

from _spark_plugin import cgroups, container, local_dirs
from _spark_plugin.container import SETTING, YARN, Limits
from _spark_plugin.process_tree import ProcessTree
from _spark_plugin.yarn import Size

PAGE, DAEMON = mmap.PAGESIZE, "python\0-m\0pyspark.daemon\0"
# Each process's parent, name, command, resident pages, file-backed pages and start.
PROCESSES = {
    10: (0, "java", "NodeManager", 9000, 0, 0),
    11: (10, "bash", "bash", 3, 1, 0),
    12: (11, "java", "java\0-Xmx1024m\0", 1000, 20, 0),
    13: (12, "python", DAEMON, 50, 10, 0),
    14: (13, "python", DAEMON, 80, 5, 0),
    15: (13, "python", DAEMON, 300, 200, 1 << 60),
    16: (14, "python", "agent", 30, 10, 0),
    17: (12, "java", "java", 1000, 20, 1 << 60),  # about to exec
}


@pytest.fixture
def proc(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "levels", list)
    for pid, (parent, name, command, resident, shared, start) in PROCESSES.items():
        files = {
            "stat": f"{pid} (a) b) S {parent} {'0 ' * 17}{start} 0",
            "comm": f"{name}\n",
            "cmdline": command,
            "environ": "CONTAINER_ID=c" * (pid > 10),
            "statm": f"9999 {resident} {shared} 1 0 70 0\n",
            f"task/{pid + (name == 'java')}/children": " ".join(
                str(child) for child, own in PROCESSES.items() if own[0] == pid
            ),
        }
        for file, text in files.items():
            (tmp_path / f"{pid}/{file}").parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / f"{pid}/{file}").write_text(text)
    return tmp_path


def spare(proc, limits):
    with mock.patch.object(container, "tree", return_value=ProcessTree(str(proc), 14)):
        rooms = container.rooms(limits)
    return {room.source: room.spare // PAGE for room in rooms}


def test_yarn_counts_every_process_with_its_mapped_files(proc, monkeypatch):
    monkeypatch.setenv("CONTAINER_ID", "c")
    limits = Limits(500 * PAGE, Size(2000 * PAGE, True))
    assert spare(proc, limits) == {YARN: 2000 - 1003 - 460, SETTING: 500 - 460}
    assert ProcessTree(str(proc), 14).workers() == [14, 15]


def test_elsewhere_the_setting_leaves_out_mapped_files(proc, monkeypatch):
    monkeypatch.delenv("CONTAINER_ID", raising=False)
    assert spare(proc, Limits(500 * PAGE)) == {SETTING: 500 - 235}


@pytest.mark.parametrize("gone", ["12", "13/task", "14/stat", "15/statm", "."])
def test_what_cannot_be_read_is_left_out(proc, gone):
    (shutil.rmtree if (proc / gone).is_dir() else lambda file: file.unlink())(proc / gone)
    assert 500 - 10_500 < spare(proc, Limits(500 * PAGE))[SETTING] <= 500


def test_spills_go_to_a_disk_if_there_is_one(tmp_path):
    assert local_dirs.is_in_memory("/dev/shm") and not local_dirs.is_in_memory("/proc")
    assert local_dirs.on_disk("/dev/shm,/proc") == ("/proc",)
    assert local_dirs.on_disk("/dev/shm") == ("/dev/shm",)
