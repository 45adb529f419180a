"""The command line's arguments."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from nvdsl.cli import doctor, scripts
from nvdsl.compiler import cache
from nvdsl.core.errors import Error
from nvdsl.core.settings import cache_bytes, cache_dir


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _file(text: str) -> str:
    if not os.path.isfile(text):
        raise argparse.ArgumentTypeError(f"there is no file {text}")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nvdsl", description="Hopper kernels in Python.")
    parser.add_argument("--version", action="version", version=f"nvdsl {doctor.version('nvdsl')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, summary: str, run: object) -> argparse.ArgumentParser:
        made = commands.add_parser(name, help=summary, description=summary)
        made.set_defaults(run=run)
        return made

    checkup = command("doctor", "check the installation, and say what to fix", doctor.examine)
    checkup.add_argument("--gpu", action="store_true", help="fail without a usable GPU")

    show = command("show", "print what a script compiles, without running kernels", scripts.show)
    stages = show.add_mutually_exclusive_group()
    for stage, summary in scripts.STAGES.items():
        stages.add_argument(
            f"--{stage}", dest="stage", action="store_const", const=stage, help=summary
        )
    show.add_argument("--depth", type=_positive, help="the levels of the tree to print")
    show.set_defaults(stage="tree")

    check = command(
        "check", "run a script on the simulator, to find hangs and races", scripts.check
    )
    check.add_argument("--seeds", type=_positive, default=1, help="the schedules to try (1)")
    check.add_argument("--banks", action="store_true", help="list bank conflicts too")

    for each in (show, check):
        each.add_argument("script", type=_file)
        each.add_argument("arguments", nargs=argparse.REMAINDER, help="these go to the script")

    storage = command("cache", "show the disk cache's place and size, or clear it", _cache)
    storage.add_argument("action", nargs="?", choices=("info", "clear"), default="info")
    command("bench", "time the library's kernels against their fastest peers", None)
    return parser


def _cache(options: argparse.Namespace) -> int:
    files = cache.entries()
    held = f"{len(files):,} entries, {sum(size for _, size, _ in files) / 2**20:,.1f} MB"
    if options.action == "clear":
        cache.clear()
        print(f"{cache_dir()}: removed {held}")
    else:
        print(f"{cache_dir()}: {held} of {cache_bytes() >> 20:,} MB")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 0 if all is well, 1 for a finding, and 2 if the command could not work."""
    argv = list(sys.argv[1:] if argv is None else argv)
    try:
        if argv[:1] == ["bench"]:
            return importlib.import_module("nvdsl.bench.suite").main(argv[1:]) or 0
        options = _parser().parse_args(argv or ["--help"])
        return options.run(options)
    except BrokenPipeError:  # as with `nvdsl show script.py | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (Error, OSError) as error:
        print(f"nvdsl: {getattr(error, 'message', error)}", file=sys.stderr)
        return 2
