"""The record of what a card did, and the docs' table of verdicts."""

import json
import re
from pathlib import Path

from .card import FAULTED, REFUSED, TOOLS
from .harness import OnCard
from .suite import ALL, TOPICS, report_of

RECORD = Path(__file__).with_name("card.json")
PAGE = Path(__file__).parents[2] / "docs" / "litmus.md"
_GENERATED = re.compile(r"(?<=<!-- verdicts -->\n).*(?=<!-- end -->)", re.DOTALL)


def read_record():
    return json.loads(RECORD.read_text())


def write_record(record):
    RECORD.write_text(json.dumps(record, indent=1, sort_keys=True) + "\n")


def went_wrong(outcome):
    return not outcome.startswith("0/")


def wrong_corrected_forms(record):
    outcomes = record["stress"].items()
    return [label for label, x in outcomes if label.endswith("corrected") and went_wrong(x)]


def _was_run(label, record):
    return all(label in record[kind] for kind in ("stress", *TOOLS))


def _on_card(test, record):
    if test.on_card is OnCard.NEVER:
        return "may hang", ""
    label = test.label(True)
    outcome = record["stress"].get(label, "not run")
    if not _was_run(label, record):
        return outcome.replace("/", " of "), "not run"
    named = ", ".join(tool for tool in TOOLS if record[tool][label])
    return outcome.replace("/", " of "), "" if outcome == REFUSED else named or "silent"


def _corrected(test, record, report):
    label = test.label(False)
    remarks = [f"{tool} objects" for tool in TOOLS if record[tool].get(label)]
    if not _was_run(label, record):
        remarks.append("not run on a card")
    elif went_wrong(record["stress"][label]):
        remarks.insert(0, f"wrong on the card ({record['stress'][label]})")
    if report is not None:
        remarks.insert(0, f"`{type(report).__name__}`")
    return ", ".join(remarks) or "passes all"


def render(record):
    rows = [
        "| Test | The broken form | Checker | Wrong on the card | Sanitizer | Corrected form |",
        "|---|---|---|---|---|---|",
    ]
    reported = 0
    for topic, title in TOPICS.items():
        rows.append(f"| | **{title}** | | | | |")
        for test in (test for test in ALL if test.topic == topic):
            error = report_of(test, True)
            reported += error is not None
            cells = (
                f"`{test.name}`",
                test.summary,
                "silent" if error is None else f"`{type(error).__name__}`",
                *_on_card(test, record),
                _corrected(test, record, report_of(test, False)),
            )
            rows.append(f"| {' | '.join(cells)} |")
    return "\n".join([_totals(record, reported), "", *rows, ""])


def _totals(record, reported):
    labels = [test.label(True) for test in ALL if _was_run(test.label(True), record)]
    ran = [label for label in labels if record["stress"][label] != REFUSED]
    wrong = sum(went_wrong(record["stress"][label]) for label in ran)
    named = sum(any(record[tool][label] for tool in TOOLS) for label in ran)
    return (
        f"The checker reports {reported} of {len(ALL)} broken forms. Of the {len(ran)} that ran on "
        f"a card, {wrong} went wrong or {FAULTED} there,\nand `compute-sanitizer` reports {named}. "
        f"Measured on: {record['card']}."
    )


def write():
    table = render(read_record())
    PAGE.write_text(_GENERATED.sub(lambda _: table, PAGE.read_text()))
