"""The manual's example runs, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_a_heading(page):
    prose = re.sub(r"`[^`\n]+`", "code", page.read_text())
    for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()
    ] == []


@pytest.mark.sweep
def test_the_readmes_example_runs_outside_the_checkout(tmp_path):
    example = re.search(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL)[1]
    (tmp_path / "example.py").write_text(example)
    printed = subprocess.check_output([sys.executable, "example.py"], cwd=tmp_path, text=True)
    assert "example.py:" in printed
    assert "row" in printed
