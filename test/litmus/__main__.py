"""Run the litmus suite on a GPU, and write the table of verdicts. From `test/`:

    python -m litmus stress [NAME ...]      on a GPU, with CuPy
    python -m litmus sanitize [NAME ...]    on a GPU, with compute-sanitizer
    python -m litmus table                  anywhere

The first two update `card.json`, and the last makes docs/litmus.md's table from that.
"""

import argparse
import os
import sys

from . import card, table
from .suite import ALL, SUITE


def stress(tests, record):
    for test, broken in card.forms(tests):
        outcome = card.stress(test, broken)
        record["stress"][test.label(broken)] = outcome
        print(test.label(broken), outcome, flush=True)


def sanitize(tests, record):
    for tool in card.TOOLS:
        for labels in card.batches(tests):
            record[tool] |= card.sanitize(tool, labels)


def main():
    if sys.argv[1:2] in (["stress-here"], ["run-here"]):
        return card.serve(sys.argv[1], sys.argv[2:])
    parser = argparse.ArgumentParser("litmus", usage=__doc__)
    parser.add_argument("command", choices=["stress", "sanitize", "table"])
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    if unknown := set(options.names) - SUITE.keys():
        parser.error(f"there is no litmus test called {', '.join(sorted(unknown))}")
    os.environ["NVDSL_DEVICE"] = "sim" if options.command == "table" else "cuda"
    if options.command == "table":
        return table.write()
    record = table.read_record() | {"card": card.description()}
    run = stress if options.command == "stress" else sanitize
    run([SUITE[name] for name in options.names] or ALL, record)
    table.write_record(record)
    if wrong := table.wrong_corrected_forms(record):
        sys.exit(f"corrected forms went wrong: {', '.join(wrong)}")


main()
