"""The manual's snippets run, its links lead somewhere, and its generated parts are current."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_snippets_run(page, tmp_path, monkeypatch):
    """They go into a file, since a kernel's source must be readable."""
    for framework in ("torch", "jax", "transformers"):
        if f"import {framework}" in page.read_text():
            pytest.importorskip(framework)
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "snippets.py"
    script.write_text("\n".join(blocks(page, "python")))
    runpy.run_path(str(script), run_name="__main__")


@each_page
def test_links_lead_to_files(page):
    targets = re.findall(
        r"\]\((?!https?:)([^)#\s]+)[^)]*\)", re.sub(r"`[^`]*`", "", page.read_text())
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_anchors_lead_to_headings(page):
    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#([^)]*)\)", page.read_text())
    assert [x for x in links if x[1] not in anchors(page.parent / (x[0] or page.name))] == []


def test_each_chapter_is_listed_under_a_number_of_its_own():
    page = (ROOT / "docs" / "chapters.md").read_text()
    listed = re.findall(r"\[(\d+)\. .*?\]\(\.\./chapters/(\w+\.py)\)", page)
    files = sorted(path.name for path in (ROOT / "chapters").glob("*.py"))
    assert listed == [(str(number), name) for number, name in enumerate(files, 1)]
    assert all(int(name[:2]) == int(number) for number, name in listed)


def test_generated_pages_are_current():
    for name, content in runpy.run_path(str(ROOT / "docs" / "generate.py"))["generated"]().items():
        assert (ROOT / "docs" / name).read_text() == content, "run docs/generate.py"
