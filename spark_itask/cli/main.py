"""Parses the command line, and turns a refusal into one line and an exit status."""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from _spark_plugin.settings import SettingError
from _spark_plugin.version import VERSION
from spark_itask.cli import bench, demo, doctor
from spark_itask.cli.requirements import Refusal


def main(arguments: Sequence[str] | None = None) -> int:
    """0: all is well. 1: a check failed. 2: the command could not run."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = _parser()
    # What follows a benchmark's name is that benchmark's to parse, --help included.
    own = 2 if arguments[:1] == ["bench"] else len(arguments)
    options, rest = parser.parse_known_args(arguments[:own])
    if rest and options.command != "doctor":
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        if options.command == "demo":
            return demo.run(options.path, options.words)
        if options.command == "bench":
            return bench.run(options.name, arguments[own:])
        if options.command == "doctor":
            return doctor.run(rest, options.timeout)
    except (Refusal, SettingError) as error:
        print(f"spark-itask: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    parser.print_help()
    return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "spark-itask", description="Zero-change shuffles and interruptible tasks for PySpark."
    )
    parser.add_argument("--version", action="version", version=f"spark-itask {VERSION}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    about = "Count and index the words of a text, on stock PySpark and with the plugin."
    command = commands.add_parser("demo", help=about, description=about)
    command.add_argument(
        "path",
        nargs="?",
        type=Path,
        help="a UTF-8 text file, plain or .gz, or a directory of them "
        "(default: the sources of Python's standard library)",
    )
    command.add_argument(
        "--words",
        type=_positive,
        default=demo.WORDS,
        help=f"how many words to read at most (default: {demo.WORDS:,})",
    )

    about = "Run a benchmark, or list them. Options after the name go to the benchmark."
    command = commands.add_parser("bench", help=about, description=about)
    command.add_argument("name", nargs="?")

    about = "Run a small job, and say for each executor what works and how to fix the rest."
    command = commands.add_parser(
        "doctor",
        help=about,
        description=about,
        usage="%(prog)s [--timeout SECONDS] [spark-submit's options]",
        epilog="Give it the options that you give spark-submit: --master, --conf, "
        "--properties-file, --archives and so on.",
        allow_abbrev=False,
    )
    command.add_argument(
        "--timeout",
        type=_positive,
        default=180,
        metavar="SECONDS",
        help="how long to wait for the cluster (default: %(default)s)",
    )
    return parser


def _positive(text: str) -> int:
    try:
        if 0 < (number := float(text)) < 1e9:
            return math.ceil(number)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number below a billion")
