"""The waits between tasks are gone, and what they were for still happens."""

import gc
import importlib
import socket
import sys
import weakref
import zipfile
import zipimport

import pytest

from spark_itask.application import OPERATORS, ZC, application
from zc_serializer import task_cost


def write_archive(path, **modules):
    with zipfile.ZipFile(path, "w") as archive:
        for name, value in modules.items():
            archive.writestr(f"{name}.py", f"VALUE = {value}")
    return str(path)


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="CPython itself reads archives lazily")
def test_an_archive_is_read_again_only_if_it_has_changed(tmp_path, monkeypatch):
    importers, read_directory, reads = zipimport.zipimporter, zipimport._read_directory, []
    monkeypatch.setattr(importers, "invalidate_caches", importers.invalidate_caches)
    monkeypatch.setattr(
        zipimport, "_read_directory", lambda p: reads.append(p) or read_directory(p)
    )
    task_cost.reread_only_changed_archives()
    importer = importers(write_archive(tmp_path / "code.zip", first=1))
    for _ in range(5):
        importer.invalidate_caches()
    assert len(reads) == 2 and not importer.find_spec("second")
    write_archive(tmp_path / "code.zip", first=1, second=2)
    importer.invalidate_caches()
    assert importer.find_spec("second")
    (tmp_path / "code.zip").unlink()
    importer.invalidate_caches()
    assert not importer.find_spec("second")


def test_a_cycle_that_outlived_its_task_is_still_collected(monkeypatch):
    class Model:
        pass

    model = Model()
    model.itself, alive = model, weakref.ref(model)
    run = task_cost.without_waits(lambda connection: 0)
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            run(connection)
            del model
            gc.collect()
            assert alive() is not None
            monkeypatch.setattr(task_cost, "FULL_COLLECTION_EVERY", 0)
            run(connection)
            gc.collect()
            assert alive() is None
        finally:
            gc.unfreeze()


def runs_without_waits(_):
    return sys.modules["__main__"].worker.__module__ == "zc_serializer.task_cost"


@pytest.mark.spark
@pytest.mark.smoke
@pytest.mark.parametrize("conf", [{}, OPERATORS, ZC], ids=["stock", "operators", "serializer"])
def test_files_added_between_tasks_can_be_imported(conf, tmp_path, monkeypatch):
    def value_of(name):
        return sc.range(2, numSlices=2).map(lambda _: importlib.import_module(name).VALUE).collect()

    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "plain.py").write_text("VALUE = 3")
    with application(conf, pyFiles=[write_archive(tmp_path / "given.zip", given=1)]) as sc:
        assert sc.range(1).map(runs_without_waits).collect() == [bool(conf)]
        assert value_of("given") == [1, 1]
        sc.addPyFile(write_archive(tmp_path / "added.zip", added=2))
        assert value_of("added") == [2, 2]
        sc.addPyFile(str(tmp_path / "plain.py"))
        assert value_of("plain") == [3, 3]
