"""However a program is laid out, the driver finds the key= function or the ITask in a stage."""

import abc
import dis
import functools
import gc
import importlib
import logging
import sys
import types
import weakref

import numpy as np
import pytest

from spark_itask import interruptible
from spark_itask.spark import driver, references

TASKS = """
from spark_itask import ITask, interruptible

keyed = interruptible(list, key=abs)
ordered = interruptible(list)

class Task(ITask):
    initialize = process = interrupt = cleanup = lambda *args: None
"""
STEPS = """
import functools, logging
import library.tasks
from library import tasks
from library.tasks import ITask, Task, interruptible, keyed, ordered

log = logging.getLogger("library")
TABLE = {"first": [keyed]}

def by_name(records): return keyed(records)
def by_module(records): return tasks.keyed(records)
def by_package(records): return library.tasks.keyed(records)
def by_another(records): return by_name(records)
def by_table(records): return TABLE["first"][0](records)
def by_default(records, task=keyed): return task(records)
def by_keyword(records, *, task=keyed): return task(records)
def by_inner(records): return [(lambda: keyed(records))() for _ in [0]]
def by_class(records): return Task()(records)
def by_chain(records, chain=Task().then(Task())): return chain(records)
def by_decorating(records): return interruptible(list, key=abs)(records)
def by_options(records, decorate=interruptible(key=abs)): return decorate(list)(records)
def by_subclassing(records): return type("T", (ITask,), {})()(records)
def by_import(records):
    from library.tasks import keyed as own
    return own(records)
def by_relative_import(records):
    from . import others
    return others.hidden(records)
@interruptible
def by_decorated(records): return keyed(records)
@functools.cache
def _cached(): return keyed
def by_cache(records): return _cached()(records)
class Base:
    def run(self, records): return keyed(records)
class Step(Base):
    def __call__(self, records): return self.run(records)
by_instance, by_method, by_partial = Step(), Step().run, functools.partial(by_another)

def not_ordered(records): return ordered(records)
def not_module(records): return tasks.ordered(records)
def not_attribute(record): return record.keyed
def not_logging(records): return log.info(records)
def not_recursive(records): return not_recursive(records)
"""
FILES = {"__init__": "", "tasks": TASKS, "others": "from .tasks import keyed as hidden"}


def may_call(function):
    answer = references.may_call(function, driver._is_unordered)
    return bool(answer and answer(set()))


@pytest.fixture
def steps(tmp_path, monkeypatch):
    (tmp_path / "library").mkdir()
    for name, text in (FILES | {"steps": STEPS}).items():
        (tmp_path / "library" / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(logging.getLogger("library"), "task", interruptible(list, key=abs), False)
    importlib.import_module("library.others")
    yield importlib.import_module("library.steps")
    for name in [name for name in sys.modules if name.partition(".")[0] == "library"]:
        del sys.modules[name]


def test_a_task_is_found_through_an_imported_module(steps):
    names = [name for name in vars(steps) if name.startswith(("by_", "not_"))]
    assert len(names) == 25
    assert {name: may_call(vars(steps)[name]) for name in names} == {
        name: name.startswith("by_") for name in names
    }


def test_a_task_is_found_through_a_script(steps):
    script = {"__name__": "__main__", "steps": steps}
    assert may_call(eval("lambda records: steps.by_name(records)", script))
    assert not may_call(eval("lambda records: steps.not_ordered(records)", script))
    assert may_call(lambda records: steps.by_name(records))


def test_a_task_is_found_through_a_class_that_cannot_be_imported(steps):
    cell = {"steps": steps}
    exec("class Step:\n def __call__(self, records): return steps.by_name(records)", cell)
    assert may_call(cell["Step"]())
    assert may_call(type("Made", (steps.Step, abc.ABC), {})())
    assert may_call(eval("type('WithoutModule', (steps.Step,), {})()", cell))


def test_an_imported_class_is_searched_once_and_only_when_asked(steps):
    steps.Table = type("Table", (), {"__module__": steps.__name__, "rows": [[]]})
    met = []
    answers = [references.may_call(steps.Table(), met.append) for _ in range(2)]
    assert not any(type(value) is dict and "rows" in value for value in met)
    seen = set()
    assert not answers[0](seen) and id(steps.Table.rows) in seen
    met.clear()
    assert not answers[1](seen) and not met


def test_globals_are_read_from_code_as_dis_reads_them():
    names = ", ".join(f"name{n}.attribute{n}" for n in range(300))
    source = f"def function(): return {names}\nclass Class: values = {names}"
    for code in references._with_inner(compile(source, "", "exec")):
        steps = dis.get_instructions(code)
        loaded = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
        assert list(references._globals_in(code)) == loaded
    assert "name299" in loaded


def test_no_metaclass_or_lazy_module_is_asked():
    class Touchy(type):
        def __eq__(cls, other):
            raise AssertionError

        def __getattribute__(cls, name):
            raise AssertionError(name)

    class Lazy(types.ModuleType):
        __dict__ = property(lambda self: 1 / 0)

    value, lazy = Touchy("Kind", (), {})(), Lazy("lazy")
    assert not may_call(lambda: (value, lazy.attribute))


def test_no_code_of_the_users_runs_and_nothing_is_kept_alive():
    class Touchy:
        def __getattribute__(self, name):
            raise AssertionError(name)

    touchy = Touchy()
    alive = weakref.ref(touchy)
    function = functools.partial(lambda own: np.sum(own), touchy)
    answer = references.may_call(function, driver._is_unordered)
    del touchy, function
    gc.collect()
    assert alive() is None and answer(set()) is False
