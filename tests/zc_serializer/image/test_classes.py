"""Classes that are defined in a script travel by value, so they are read in another process."""

import pickle
import subprocess
import sys

import pytest

from tests.zc_serializer.wire import Wire

READER = """
import pickle, sys
from tests.zc_serializer.wire import Wire
wire = Wire()
wire.handles = pickle.load(sys.stdin.buffer)
with wire.reading() as records:
    print([value.show() for _, value in records])
"""

PLAIN = """
import abc, collections, dataclasses, enum, logging, math, re, typing
LIMIT, WORD, log = 3, re.compile("a"), logging.getLogger("job")
class Colour(enum.Enum):
    RED = 1
class Base(abc.ABC):
    __slots__ = ()
    def show(self): return (self.n + math.floor(LIMIT), bool(WORD and log), Colour.RED.name)
@dataclasses.dataclass(frozen=True, order=True)
class Data(Base):
    n: int = 0
    tags: list[str] = dataclasses.field(default_factory=list)
    @property
    def twice(self): return 2 * self.n
    @classmethod
    def of(cls, n): return cls(n)
class Named(typing.NamedTuple):
    n: int = 0
    show = Base.show
class Slotted(Base):
    __slots__ = ("n",)
    def __init__(self, n): self.n = n
values = [Data(1), Named(2), Slotted(3)]
"""
SENTINEL = """
import dataclasses
UNSET = object()
@dataclasses.dataclass
class Option:
    value: object = UNSET
    def show(self): return self.value is UNSET
values = [Option(1), Option()]
"""
CONSTANT = """
class Colour:
    def show(self): return self is Colour.RED
Colour.RED = Colour()
values = [Colour(), Colour.RED]
"""
REGISTRY = """
class Symbol:
    names = []
    def __init__(self, name):
        self.index = len(self.names)
        self.names.append(name)
    def show(self): return self.names[self.index]
values = map(Symbol, "abc")
"""
REBOUND = """
class Symbol:
    names = ()
    def __init__(self, name):
        self.index = len(self.names)
        Symbol.names += (name,)
    def show(self): return self.names[self.index]
values = map(Symbol, "abc")
"""


@pytest.mark.parametrize(
    ("script", "shown", "pickled"),
    [
        (PLAIN, [(n, True, "RED") for n in (4, 5, 6)], 0),
        (SENTINEL, [False, True], 2),
        (CONSTANT, [False, True], 2),
        (REGISTRY, ["a", "b", "c"], 3),
        (REBOUND, ["a", "b", "c"], 0),
    ],
    ids=["plain", "sentinel", "constant", "registry", "rebound"],
)
def test_a_scripts_class_means_the_same_to_the_reader(script, shown, pickled):
    scope = {"__name__": "__main__"}
    exec(compile(script, "script.py", "exec"), scope)
    wire = Wire("compact").send(enumerate(scope["values"]))
    printed = subprocess.check_output(
        [sys.executable, "-c", READER], input=pickle.dumps(wire.handles)
    )
    assert (printed.decode().strip(), wire.counts["pickled_records"]) == (str(shown), pickled)


def test_an_iterator_that_an_object_keeps_is_read_once():
    class Kept:
        def __init__(self):
            self.items = iter([1, 2, 3])

        def __reduce__(self):
            return list, (), None, self.items

    deep = []
    for _ in range(140):
        deep = [deep]
    assert Wire().send([(0, (Kept(), deep))]).receive() == [(0, ([1, 2, 3], deep))]
