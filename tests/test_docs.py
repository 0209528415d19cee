"""The docs' examples run, their links lead somewhere, and their tables match the data."""

import re
import subprocess
import sys

import pytest

from benchmarks import tables
from tests.wheels import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """A page's `python` blocks as one program. A `py` block is a fragment."""
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples(page, tmp_path):
    program = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{examples(page)}"
    command = [sys.executable, "-W", "error:mlx_xent", "-c", program]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_tables(page):
    text = page.read_text()
    assert "<!-- table" in text
    assert text == tables.filled(text), "run python -m benchmarks.tables"
