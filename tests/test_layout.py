"""What import-linter cannot say about the layout."""

from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_no_folder_has_more_than_16_modules():
    modules = Counter(
        str(file.parent.relative_to(ROOT))
        for tree in ("_spark_plugin", "spark_itask", "zc_serializer", "tests")
        for file in (ROOT / tree).rglob("*")
        if file.suffix in (".py", ".c") and file.stem != "__init__"
    )
    assert len(modules) > 20
    assert {folder: count for folder, count in modules.items() if count > 16} == {}
