"""Values of every kind, and a description of a value that tells all that a user could."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import pickle
import struct
import typing
import uuid

import cloudpickle
from hypothesis import strategies as st

Pair = collections.namedtuple("Pair", "left right")


class Typed(typing.NamedTuple):
    only: object


class Doubling(Pair):
    __slots__ = ()

    def __new__(cls, left, right):
        return super().__new__(cls, [left], right)


@dataclasses.dataclass(eq=False)
class Plain:
    content: object


@dataclasses.dataclass(eq=False, slots=True)
class Slotted:
    content: object


class Stateful:
    def __init__(self, content):
        self.content, self.transient = content, "dropped"

    def __getstate__(self):
        return [self.content]

    def __setstate__(self, state):
        self.content, self.restored = state[0], True


class Reducing:
    def __init__(self, content):
        self.content = content

    def __reduce__(self):
        return Plain, (self.content,)


class Keywords:
    def __new__(cls, *, content):
        return super().__new__(cls)

    def __init__(self, *, content):
        self.content = content

    def __getnewargs_ex__(self):
        return (), {"content": 1}


class Colour(enum.Enum):
    RED = 1
    BLUE = "blue"


Text = type("Text", (str,), {"__module__": __name__})
Number = type("Number", (int,), {"__module__": __name__})
Listing = type("Listing", (list,), {"__module__": __name__})
Table = type("Table", (dict,), {"__module__": __name__})
Row = type("Row", (tuple,), {"__module__": __name__})

texts = st.text(st.characters(), max_size=12) | st.sampled_from(
    [
        "",
        "a",
        "é",
        "\ud800",
        "a\udfff\ud800",
        "\ud83d\udc0d",
        "\0",
        "🐍" * 3,
        "x" * 9000,
        "€" * 5000,
    ]
)
integers = st.integers() | st.builds(
    lambda power, step, sign: sign * (2**power + step),
    st.sampled_from([2, 7, 8, 16, 30, 31, 32, 60, 63, 64, 90, 4000]),
    st.integers(-2, 2),
    st.sampled_from([1, -1]),
)
binaries = st.binary(max_size=20) | st.just(b"\xff" * 9000)
leaves = st.one_of(st.none(), st.booleans(), integers, st.floats(), texts, binaries)
immutables = st.recursive(
    leaves, lambda inner: st.lists(inner, max_size=4).map(tuple), max_leaves=8
)
zones = st.none() | st.integers(-1000, 1000).map(
    lambda minutes: datetime.timezone(datetime.timedelta(minutes=minutes))
)
keys = st.one_of(st.none(), integers, texts, binaries, st.tuples(integers, texts), st.dates())
others = st.one_of(
    st.dates(),
    st.datetimes(timezones=zones),
    st.times(),
    st.timedeltas(),
    st.decimals(),
    st.fractions(),
    st.complex_numbers(),
    st.uuids(),
    st.sampled_from([*Colour, Plain, len, int, type(None), ..., NotImplemented, range(3), pickle]),
    binaries.map(bytearray),
    texts.map(Text),
    integers.map(Number),
    st.sets(keys, max_size=4),
    st.frozensets(keys, max_size=4),
)


def _containers(inner):
    lists = st.lists(inner, max_size=4)
    dicts = st.dictionaries(keys, inner, max_size=3)
    return st.one_of(
        *(lists.map(kind) for kind in (list, tuple, Listing, Row, collections.deque)),
        *(dicts.map(kind) for kind in (dict, Table, collections.OrderedDict)),
        dicts.map(lambda items: collections.defaultdict(list, items)),
        *(inner.map(kind) for kind in (Plain, Slotted, Stateful, Reducing, Typed)),
        inner.map(lambda content: Keywords(content=content)),
        inner.map(lambda content: (content, [content])),
        st.builds(Pair, inner, inner),
        st.builds(Doubling, inner, inner),
    )


trees = st.recursive(leaves | others, _containers, max_leaves=12)


@st.composite
def graphs(draw):
    """Containers that hold each other in any way, through tuples too."""
    lists = [[] for _ in range(draw(st.integers(1, 12)))]
    nodes = list(lists)
    wrappers = [Plain, Stateful, Reducing, Typed, lambda x: (x,), lambda x: {1: x}]
    for _ in range(draw(st.integers(0, 20))):
        node = nodes[draw(st.integers(0, len(nodes) - 1))]
        if draw(st.booleans()):
            nodes.append(draw(st.sampled_from(wrappers))(node))
        else:
            lists[draw(st.integers(0, len(lists) - 1))].append(node)
    return nodes[-1], nodes[0]


values = trees | graphs()

_BY_REPR = (
    *(datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, fractions.Fraction),
    *(complex, range, uuid.UUID, enum.Enum, type, type(len), type(pickle)),
)


def describe(value, seen=None):
    """Equal for two values if their types, bits, orders and shared mutable parts are."""
    seen = {} if seen is None else seen
    kind = type(value)
    if kind is float:
        return struct.pack("d", value)
    if isinstance(value, (str, bytes, int)):
        return kind, value, hash(value)
    if isinstance(value, _BY_REPR) or value is None or value is ... or value is NotImplemented:
        return repr(value)
    if not isinstance(value, (tuple, frozenset)):
        if id(value) in seen:
            return "again", seen[id(value)][0]
        seen[id(value)] = len(seen), value
    parts = []
    if isinstance(value, dict):
        parts += [part for item in value.items() for part in item]
    elif isinstance(value, (set, frozenset)):
        parts += sorted(value, key=ascii)
    elif isinstance(value, (tuple, list, collections.deque, bytearray)):
        parts += [bytes(value)] if kind is bytearray else value
    parts += [part for item in getattr(value, "__dict__", {}).items() for part in item]
    parts += [value.content] if kind is Slotted else []
    return kind, [describe(part, seen) for part in parts]


def as_stock_gives(value):
    return pickle.loads(cloudpickle.dumps(value, 5))
