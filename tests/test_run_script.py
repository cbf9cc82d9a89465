"""`./run` on a machine that lacks something."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("variable", "advice"),
    [("PYTHON", "python3-venv"), ("JAVA_HOME", "openjdk-17"), ("CC", "gcc python3-dev")],
)
def test_it_says_what_to_install(variable, advice, tmp_path):
    environment = {**os.environ, "PYTHON": sys.executable, variable: str(tmp_path / "nothing")}
    command = [Path(__file__).parents[1] / "run", "demo"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and f"apt install {advice}" in line
