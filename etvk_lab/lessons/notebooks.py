"""What the lab reads from its own notebooks: the solutions, and a student's copy."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from ..base.errors import LabError
from ..base.files import bundled

_SOLUTION = re.compile(r"<details><summary>Solution</summary>.*?</details>", re.DOTALL)
_FOLDED = "<details><summary>The answer: predict and run first</summary>\n\n{}\n\n</details>"


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise LabError(f"{path} is not a notebook: {error}.") from None


def puzzle_solutions() -> dict[str, str]:
    """By the puzzle's name. They draw the goal, and no mark depends on them."""
    paths = sorted(bundled("notebooks").glob("0[34]-*.ipynb"))
    text = "".join("".join(cell["source"]) for path in paths for cell in _read(path)["cells"])
    return dict(re.findall(r"```glsl\n%%puzzle (\w+)\n(.*?)```", text, re.DOTALL))


def student_copy(path: Path) -> str:
    """With no solutions and no outputs. Prose that answers a prediction is folded away."""
    notebook, kept = _read(path), []
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            cell |= {"outputs": [], "execution_count": None}
        elif not (text := _SOLUTION.sub("", "".join(cell["source"])).strip()):
            continue
        else:
            text = re.sub(r"\[([^]]+)\]\(\.\./docs/.+?\)", r"`\1`", text)  # docs/ is not copied
            is_answer = "answer" in cell["metadata"].get("tags", ())
            cell["source"] = _FOLDED.format(text) if is_answer else text
        kept.append(cell)
    notebook["metadata"].pop("widgets", None)  # their saved state is an output too
    return json.dumps(notebook | {"cells": kept}, indent=1, ensure_ascii=False) + "\n"
