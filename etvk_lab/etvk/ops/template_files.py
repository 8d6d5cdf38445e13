"""A shader template in ET-VK's format: its files, its variants, and their expansion to GLSL."""

from __future__ import annotations

import copy
import functools
import glob
import importlib.util
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ...base.errors import LabError, suggest
from ...gpu.shaderc import ShaderError, compile_glsl
from ...gpu.spirv import Reflection, reflect

Variant = tuple[tuple[str, Any], ...]
"""The parameters of one variant, its `NAME` among them."""
Place = tuple[str, int]

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include\s+[<"]([^>"]+)[>"]', re.MULTILINE)
_MARK = re.compile(r"/\*@(\d+)@\*/")
_MAX_ERRORS = 3


@functools.cache
def _generator() -> ModuleType:
    """The wheel's shader generator, loaded alone: importing its package takes many seconds."""
    package = importlib.util.find_spec("executorch")
    for folder in (package and package.submodule_search_locations) or ():
        file = Path(folder, "backends", "vulkan", "runtime", "gen_vulkan_spv.py")
        spec = importlib.util.spec_from_file_location("etvk_lab_shader_generator", file)
        if file.is_file() and spec and spec.loader:
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            search_path = sys.path[:]
            try:
                spec.loader.exec_module(module)
            finally:
                sys.path[:] = search_path  # it appends its own folder
            return module
    raise LabError("ET-VK's templates need ExecuTorch's generator: pip install executorch.")


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise LabError(f"Could not read {path}: {error.strerror}.") from error


def _includes(text: str, folder: Path) -> dict[str, Path]:
    """Each file that the text may include, from the folder or else the nearest one above it.

    A macro in a name, as in "${OP}.glslh", fits any.
    """
    found: dict[str, Path] = {}
    for name in _INCLUDE.findall(text):
        pattern = "*".join(map(glob.escape, re.split(r"\$\{.*?\}", name)))
        for root in (folder, *folder.parents):
            files = [own for own in glob.glob(pattern, root_dir=root) if (root / own).is_file()]
            found |= {own: root / own for own in sorted(files)}
            if files:
                break
    return found


@functools.lru_cache(maxsize=64)
def _variants(yaml: Path, text: str) -> tuple[Variant, ...]:
    parser = _generator().SPVGenerator([], {}, None)
    try:
        # The parser takes only a file that it has found itself, in the locale's encoding.
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, yaml.name).write_text(text, errors="replace")
            parser.addSrcAndYamlFiles([folder])
            parser.parseTemplateYaml(str(Path(folder, yaml.name)))
    except Exception as error:  # the generator reports a bad file in many ways
        reason = f"{type(error).__name__}: {error}".removesuffix(": ")
        raise LabError(f"{yaml.name} does not list variants as ET-VK's do. {reason}") from None
    if not (found := parser.shader_template_params.get(yaml.stem)):
        raise LabError(f"{yaml.name} must list shader_variants under the key {yaml.stem!r}.")
    for variant in found:
        del variant["YAML_SRC_FULLPATH"]
    return tuple(tuple(variant.items()) for variant in found)


@dataclass(frozen=True, eq=False)
class Expansion:
    """One variant as a whole shader."""

    name: str
    source: str
    vulkan: tuple[int, int]
    reflection: Reflection
    origins: tuple[Place, ...]
    """The file and line that each line of `source` came from."""


@dataclass(frozen=True)
class Template:
    """The files as they were when they were read. Nothing after that touches the disk."""

    name: str
    files: tuple[tuple[str, str], ...]
    """The name and text of the template, and of all that it includes."""
    variants: tuple[Variant, ...]

    def __hash__(self) -> int:
        return hash(self.files)  # a variant may hold lists

    @classmethod
    def read(cls, path: Path) -> Template:
        files = {path.name: _read(path)}
        queue = [(files[path.name], path.parent)]
        for text, folder in queue:
            for included, file in (_includes(text, path.parent) | _includes(text, folder)).items():
                if included not in files:
                    files[included] = _read(file)
                    queue.append((files[included], file.parent))
        yaml = path.with_suffix(".yaml")
        variants = _variants(yaml, _read(yaml)) if yaml.exists() else ((("NAME", path.stem),),)
        return cls(path.name, tuple(files.items()), variants)

    def candidates(self, name: str | None, tuned: Mapping[str, float]) -> list[int]:
        """The places of the variants among which only dtype and storage need to choose."""
        every = [dict(variant) for variant in self.variants]
        keys = ("NAME", "VARIANT_NAME")
        for key in keys:
            places = [i for i, own in enumerate(every) if name is None or own.get(key) == name]
            if places:
                break
        else:
            known = dict.fromkeys(own[key] for own in every for key in keys if key in own)
            raise LabError(f"{self.name} has no variant {name!r}.{suggest(name, known)}")

        def purpose(own: dict[str, Any]) -> str:
            others = own.keys() - {*keys, *tuned}
            return repr({k: own[k] for k in sorted(others) if not re.search("DTYPE|STORAGE", k)})

        kinds = {purpose(every[place]): every[place] for place in reversed(places)}
        if len(kinds) > 1:
            stems = {own.get("VARIANT_NAME", own["NAME"]) for own in kinds.values()}
            names = stems if len(stems) > 1 else {every[place]["NAME"] for place in places}
            raise LabError(
                f"The variants of {self.name} differ in more than dtype and storage. Name one "
                f"with variant=: {', '.join(sorted(names))}."
            )
        return places

    def expand(self, place: int, tuned: Mapping[str, float]) -> Expansion:
        """A variant, in which tuned constants replace the parameters of the same name."""
        own = dict(self.variants[place])
        return _expand(self, place, tuple(item for item in tuned.items() if item[0] in own))

    def lines(
        self, name: str, parameters: Mapping[str, Any], within: tuple[str, ...] = ()
    ) -> Iterator[tuple[str, Place]]:
        """Each line of a file's expansion, includes and all, and the line that it came from."""
        generator, files = _generator(), dict(self.files)
        helpers = {**generator.DEFAULT_ENV, **generator.TYPE_MAPPINGS, **generator.UTILITY_FNS}
        marked = [
            line
            if re.match(r"\s*($|\$(?!\{))", line)
            else re.sub(r"^\s*", rf"\g<0>/*@{number}@*/", line)
            for number, line in enumerate(files[name].splitlines(), 1)
        ]
        try:
            text = generator.preprocess("\n".join(marked), {**copy.deepcopy(helpers), **parameters})
        except Exception as error:  # a template is Python, and can fail in any way
            reason = f"{type(error).__name__}: {_MARK.sub('', str(error))}"
            if isinstance(error, NameError) and not within:
                reason += f". Parameters come from {Path(name).stem}.yaml, beside the template."
            raise LabError(f"ET-VK's generator cannot expand {name}. {reason}") from None
        number = 1
        for line in text.splitlines():
            if mark := _MARK.search(line):
                number, line = int(mark[1]), _MARK.sub("", line)
            include = _INCLUDE.match(line)
            if not include:
                yield line, (name, number)
            elif include[1] not in files:  # an #if may still skip it
                absent = f"{include[1]} is not in the folder of the template, or above it"
                yield f'#error "{absent}"', (name, number)
            elif include[1] not in (*within, name):
                yield from self.lines(include[1], {}, (*within, name))

    def explain(self, log: str, places: tuple[Place, ...]) -> str:
        """The compiler's report, with the template's own files and lines."""
        found: dict[Place, str] = {}
        for line, message in re.findall(r"^generated:(\d+): error: (.*)", log, re.MULTILINE):
            if "compilation terminated" not in message:
                found.setdefault(places[min(int(line), len(places)) - 1], message.strip())
        quoted = [
            f"line {line} of {name}: {message}\n"
            f"> {line:3} | {dict(self.files)[name].splitlines()[line - 1]}"
            for (name, line), message in list(found.items())[:_MAX_ERRORS]
        ]
        return "\n".join(quoted) or log


@functools.lru_cache(maxsize=256)
def _expand(template: Template, place: int, tuned: tuple[tuple[str, float], ...]) -> Expansion:
    parameters: dict[str, Any] = dict((*template.variants[place], *tuned))
    expanded = list(template.lines(template.name, parameters))
    source = "".join(f"{line}\n" for line, _ in expanded)
    origins = tuple(origin for _, origin in expanded)
    major, minor = map(int, str(parameters.get("VK_VERSION", "1.1")).split("."))
    try:
        spirv = compile_glsl(source, (major, minor))
    except ShaderError as error:
        report = template.explain(error.log, origins)
        raise ShaderError(f"{parameters['NAME']} does not compile.\n{report}", error.log) from None
    return Expansion(parameters["NAME"], source, (major, minor), reflect(spirv), origins)
