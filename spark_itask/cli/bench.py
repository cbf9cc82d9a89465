"""`spark-itask bench`: runs a module of benchmarks/, from a checkout or an installed package."""

import ast
import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from spark_itask.cli.requirements import Refusal, missing, require_spark

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries them inside the package, since `benchmarks` is no name to take in site-packages.
_ROOT = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent


def catalogue() -> dict[str, str]:
    """The modules that can be run, each with the first line of its docstring."""
    sources = {file.stem: file.read_text("utf-8") for file in _ROOT.glob("benchmarks/*.py")}
    return {
        name: (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]
        for name, source in sorted(sources.items())
        if 'if __name__ == "__main__":' in source
    }


def run(name: str | None, arguments: Sequence[str]) -> int:
    known = catalogue()
    if name is None:
        for name, about in known.items():
            print(f"{name:{max(map(len, known))}}  {about}")
        print("\nRun one with: spark-itask bench NAME [--help]")
        return 0
    if name not in known:
        raise Refusal(f"There is no benchmark {name!r}. There are: {', '.join(known)}.")
    source = (_ROOT / "benchmarks" / f"{name}.py").read_text("utf-8")
    if "spark_itask.application" in source:
        require_spark()
    sys.path.insert(0, str(_ROOT))
    # For the processes that a benchmark starts, Spark's workers among them.
    paths = filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")])
    os.environ |= {"PYTHONPATH": os.pathsep.join(paths), "PYSPARK_PYTHON": sys.executable}
    sys.argv[1:] = arguments
    try:
        runpy.run_module(f"benchmarks.{name}", run_name="__main__", alter_sys=True)
    except ModuleNotFoundError as error:
        raise missing(str(error.name).partition(".")[0]) from None
    return 0
