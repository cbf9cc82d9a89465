"""Runs notebooks and saves them with their outputs: python scripts/run_notebooks.py NOTEBOOK..."""

import sys
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient


def execute(path: Path, parameters: str = "") -> Any:
    """`parameters` is code that runs after the cell of that tag."""
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        if parameters and "parameters" in cell.metadata.get("tags", ()):
            cell.source += f"\n{parameters}"
    client = NotebookClient(notebook, timeout=None, record_timing=False, coalesce_streams=True)
    return client.execute(cwd=str(path.parent))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        nbformat.write(execute(Path(name)), name)
