"""A stand-in for the wheel of 0.1.0: its file names, its start-up hook's line and version check."""

import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

HERE = Path(__file__).parent
INFO = "spark_itask-0.1.0.dist-info"


def install(environment):
    """Makes a virtual environment that has it. Returns that environment's Python."""
    names = (
        (HERE / "files.txt").read_text().replace("cpython-TAG", sysconfig.get_config_var("SOABI"))
    )
    files = dict.fromkeys(names.split(), "") | {
        "spark_itask.pth": "import _spark_itask_hook; _spark_itask_hook.install()\n",
        "_spark_itask_hook.py": "def install(): pass\n",
        "zc_serializer/requirement.py": (HERE / "requirement.py").read_text(),
        f"{INFO}/METADATA": "Metadata-Version: 2.1\nName: spark-itask\nVersion: 0.1.0\n",
        f"{INFO}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-any\n",
        f"{INFO}/entry_points.txt": "[console_scripts]\nspark-itask = spark_itask.cli.main:main\n",
    }
    files[f"{INFO}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{INFO}/RECORD"])
    venv.create(environment)
    python, path = environment / "bin/python", environment / "spark_itask-0.1.0-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
    pip = sys.executable, "-m", "pip", "--python", python
    subprocess.run([*pip, "install", "--compile", "--quiet", "--no-index", path], check=True)
    return python
