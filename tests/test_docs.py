"""The manual's links lead somewhere, and its first examples run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def test_links_lead_to_files():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("data/*.md")]
    pages.append(ROOT / "shaders" / "README.md")
    links = [
        page.parent / target
        for page in pages
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    ]
    assert [link for link in links if not link.exists()] == []


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/interface.md"])
def test_the_first_example_runs(page):
    code = re.search(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)[1]
    names = {}
    exec(code, names)
    assert names["program"].check().ok
