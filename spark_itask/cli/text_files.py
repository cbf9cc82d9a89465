"""Reads the text and the edge lists that users point the demo and the notebooks to."""

import gzip
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from spark_itask.cli.requirements import Refusal


def files(path: str | Path) -> list[Path]:
    """The file, or all under a directory. As in Spark, names that start with . or _ are skipped."""
    path = Path(os.path.expanduser(path))
    if not os.path.exists(path):
        raise Refusal(f"{path} does not exist. Give a local file or directory.")
    if not path.is_dir():
        return [path]
    return sorted(
        file
        for file in path.rglob("*")
        if file.is_file() and not any(part[0] in "._" for part in file.relative_to(path).parts)
    )


def lines(file: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number."""
    not_text = f"{file} is not UTF-8 text. Save it as UTF-8, plain or as .gz, or leave it out."
    opener = gzip.open if file.suffix.lower() == ".gz" else open
    try:
        with opener(file, "rt", encoding="utf-8-sig") as text:
            for number, line in enumerate(text, 1):
                if "\0" in line:
                    raise Refusal(not_text)
                if stripped := line.strip():
                    yield number, stripped
    except UnicodeDecodeError:
        raise Refusal(not_text) from None
    except (OSError, EOFError, zlib.error) as error:
        raise Refusal(f"{file} cannot be read: {getattr(error, 'strerror', 0) or error}.") from None
