import json
import re
from pathlib import Path

import pytest

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))
TINY = {"1-tour": 0.005, "2-itask": 0.0005, "3-zcot": 0.002, "4-tpch": 0.005}


def outputs(notebook):
    return [output for cell in notebook["cells"] for output in cell.get("outputs", ())]


def has_a_plot(notebook):
    return any("image/png" in output.get("data", ()) for output in outputs(notebook))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_is_saved_with_the_outputs_of_one_whole_run(path):
    notebook = json.loads(path.read_text("utf-8"))
    counts = [cell["execution_count"] for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert has_a_plot(notebook)
    for output in outputs(notebook):
        assert output["output_type"] != "error"
        text = "".join(output.get("text") or output["data"]["text/plain"])
        assert not re.search(r"(?<![\w.])/[a-z]+/\w", text), "a path of the machine that ran it"


@pytest.mark.spark
@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs(path):
    """Each notebook checks its own results against stock or DuckDB."""
    from scripts.run_notebooks import execute

    assert has_a_plot(execute(path, f"SCALE = {TINY[path.stem]}"))
