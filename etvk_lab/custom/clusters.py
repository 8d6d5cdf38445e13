"""Gives a user's shader `cluster_sum` and the rest of `include/cluster.glsl`."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from ..base.capabilities import Capabilities
from ..base.errors import LabError
from ..codegen.bodies import shader_file
from ..codegen.source import Frame
from ..measure.op_reports import Constants
from .language import Body

# Released shaders use the names on the right.
FIRST_NAMES = {
    "cluster_sum": "team_sum",
    "cluster_max": "team_max",
    "cluster_partials": "team_partials",
    "CLUSTER_ID": "TEAM",
    "THREAD_IN_CLUSTER": "LANE",
    "CLUSTER_SIZE": "LANES",
}


def library(
    body: Body,
    constants: Constants,
    known: Mapping[str, Any],
    workgroup: tuple[int, ...],
    device: Capabilities,
) -> str:
    """The GLSL, if the body needs it. The cluster's size is then added to `constants`."""
    words = set(re.findall(r"\w+", body.code))
    own = {*constants, *re.findall(r"(?:#define|float|int|vec4)\s+(\w+)", body.code)}
    standard = not (words - own).isdisjoint(FIRST_NAMES)
    if not standard and words.isdisjoint(FIRST_NAMES.values()):
        return ""
    name, threads = "CLUSTER_SIZE" if standard else "LANES", math.prod(workgroup)
    size = constants[name] = known[name]
    if not isinstance(size, int) or size < 1 or size & (size - 1) or threads % size:
        raise LabError(f"{name} must be a power of two that divides {threads} threads; got {size}.")
    text = shader_file("include/cluster", CLUSTER_SIZE=size).text(Frame((), workgroup, device))
    if not standard:  # the body is then free to use the standard names for things of its own
        return re.sub(r"\w+", lambda word: FIRST_NAMES.get(word[0], word[0]), text)
    both = ((new, old) for new, old in FIRST_NAMES.items() if old in words - own)
    return text + "".join(f"#define {old} {new}\n" for new, old in both)
