import os
import subprocess
import sys


def spark_itask(*arguments, **environment):
    """The command in a process of its own, as from a terminal."""
    return subprocess.run(
        [sys.executable, "-m", "spark_itask", *map(str, arguments)],
        env={**os.environ, "PYTHONWARNINGS": "ignore::FutureWarning", **environment},
        capture_output=True,
        text=True,
        timeout=280,
    )


def refusal(done):
    """The one line that a command which cannot run prints."""
    assert done.returncode == 2, done
    (line,) = done.stderr.splitlines()
    return line
