from collections import Counter
from itertools import islice

import pytest

from benchmarks import web_graph
from spark_itask.cli.requirements import Refusal


@pytest.mark.parametrize(
    "text",
    [
        "1 2\n1 3\n40 1\n",
        "# Directed graph\n# FromNodeId\tToNodeId\n1\t2\n\n1\t3\n  # more\n40\t1",
        "% asym unweighted\n1 2 1 999\n1 3 0.5 999\n40 1 1 999\n",
        '\ufeffsource,target\r\n"1","2"\r\n1, 3\r\n,\r\n40,1\r\n',
        "Links\nnode1,node2\n1.0,2.0\n1.0,3.0\n40.0,1.0\n",
        "from;to;weight\n1;2;0,5\n1;3;1\n40;1;\n",
    ],
)
def test_edge_lists_as_people_save_them(tmp_path, text):
    (tmp_path / "edges").write_bytes(text.encode())
    assert list(web_graph.read(tmp_path / "edges")) == [(1, 2), (1, 3), (40, 1)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1 2\n\n3\n", "line 3: '3' is not an edge"),
        ("1.5 2\n", "line 1"),
        ("1 2.5\n", "line 1"),
        ("1,000\t2,000\n", "line 1"),
        ("a.html b.html\nb.html c.html\n", "no edges.*two page numbers"),
        ("NaN,2\n1,3\n", "line 1"),
        ("1 2\na b\n", "line 2"),
        ("target,source\n2,1\n", "line 1.*the source first"),
        ("# ToNodeId\tFromNodeId\n2\t1\n", "line 1.*the source first"),
        ("1,3\n#REF!,2\n", "line 2"),
        ("1,3\n20,1,000\n", "line 2.*no commas"),
        ("1,3\n3,000,1\n", "line 2.*no commas"),
        ("# only this\n", "holds no edges"),
    ],
)
def test_anything_else_is_named(tmp_path, text, cause):
    (tmp_path / "edges").write_text(text)
    with pytest.raises(Refusal, match=cause):
        list(web_graph.read(tmp_path / "edges"))


def test_the_generated_graph_repeats_and_has_a_heavy_tail():
    edges = list(islice(web_graph.generated(), 100_000))
    assert edges == list(islice(web_graph.generated(), 100_000))
    degrees = sorted(Counter(target for _, target in edges).values())
    assert degrees[len(degrees) // 2] <= 3
    assert degrees[-1] > 1000


def test_as_text_keeps_every_link():
    edges = [(1, target) for target in range(9)] + [(2, 1)]
    assert list(web_graph.as_text(edges)) == ["p1 p0 p1 p2 p3 p4 p5 p6 p7", "p1 p8", "p2 p1"]
