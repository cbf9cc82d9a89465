import pytest

from _spark_plugin import spark_conf


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (" ${spark.b}g", "2g"),
        ("${env:SIZE}", "2"),
        ("${spark.unset} ${env:UNSET_SIZE} ${system:SIZE}",) * 2,
        ("${spark.a}",) * 2,
    ],
)
def test_references_are_filled_in_where_they_are_known(monkeypatch, value, expected):
    monkeypatch.setenv("SIZE", "2")
    assert spark_conf.text({"spark.a": value, "spark.b": "${env:SIZE}"}, "spark.a") == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("", 7),
        ("3", 3),
        ("3145728b", 3),
        ("3072k", 3),
        ("3Mi", 3),
        ("3GiB", 3072),
        ("1tb", 1 << 20),
    ],
)
def test_sizes(value, expected):
    assert spark_conf.mebibytes({"spark.a": value}, "spark.a", "7m") == expected
