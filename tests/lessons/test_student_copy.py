"""The student's copy is a folder of notebooks, with nothing beside them."""

import re

from etvk_lab.lessons.notebooks import student_copy
from scripts.run_notebooks import NOTEBOOKS


def test_every_link_leads_to_another_notebook():
    text = "".join(map(student_copy, NOTEBOOKS))
    links = set(re.findall(r"\]\(([^)]+\.(?:md|ipynb))", text))
    assert links == {path.name for path in NOTEBOOKS}
    assert "`docs/glossary.md`" in text
