import gzip

import pytest

from spark_itask.cli import text_files
from spark_itask.cli.requirements import Refusal

TEXT = "naïve café\n\n  two  words \nlast"
LINES = [(1, "naïve café"), (3, "two  words"), (4, "last")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", TEXT.encode()),
        ("windows.txt", TEXT.replace("\n", "\r\n").encode("utf-8-sig")),
        ("old mac", TEXT.replace("\n", "\r").encode()),
        ("packed.txt.gz", gzip.compress(TEXT.encode("utf-8-sig"))),
        ("PACKED.GZ", gzip.compress(TEXT.encode())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_text_as_people_save_it(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert list(text_files.lines(tmp_path / name)) == LINES


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("latin.txt", TEXT.encode("latin-1"), "is not UTF-8 text"),
        ("wide.txt", "two words".encode("utf-16-le"), "is not UTF-8 text"),
        ("packed.txt", gzip.compress(b"words"), "plain or as .gz"),
        ("plain.gz", b"words", "Not a gzipped file"),
        ("cut.gz", gzip.compress(b"words" * 99)[:-9], "ended before"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Refusal, match=f"{name}.*{cause}"):
        list(text_files.lines(tmp_path / name))


def test_a_directory_is_read_as_spark_wrote_it(tmp_path):
    names = ["part-1", "part-0", "_SUCCESS", ".part-0.crc", ".git/HEAD", "more/part-2"]
    for name in names:
        (file := tmp_path / "_out" / name).parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    found = text_files.files(tmp_path / "_out")
    assert [file.name for file in found] == ["part-2", "part-0", "part-1"]
