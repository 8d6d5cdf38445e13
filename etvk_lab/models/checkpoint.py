"""A Hugging Face model's config and weights, found as `from_pretrained` finds them."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import torch

from ..base import dtypes
from ..base.errors import LabError
from ..base.files import user_path

Config = Any
"""A transformers config. That package is optional, and slow to import."""

EMBEDDING, OUTPUT_LAYER = "embed_tokens.weight", "lm_head.weight"

# In transformers' order of preference.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# What the class that saved a decoder may have put before its weights' names.
_WRAPPERS = re.compile(r"^((model|language_model)\.)+")
_PLAIN_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """transformers, the hub and the file formats report bad data in many ways."""
    try:
        yield
    except LabError:
        raise
    except Exception as error:
        raise LabError(f"{what} could not be read: {' '.join(str(error).split())}") from error


def open_model(model: object) -> tuple[Config, str | None]:
    """The config, and the folder or name that has the weights. A bare config has none."""
    try:
        import transformers
    except ImportError as error:
        raise LabError("lab.llama needs transformers: pip install transformers.") from error

    if isinstance(model, transformers.PretrainedConfig):
        return model, None
    if isinstance(model, Mapping):
        with reading("The config"):
            return transformers.AutoConfig.for_model(**{"model_type": "llama", **model}), None
    if not isinstance(model, str | os.PathLike):
        raise LabError(f"lab.llama takes a name, a folder or a config; got {type(model).__name__}.")
    path = user_path(model)
    may_be_a_name = isinstance(model, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model)
    if not may_be_a_name and not os.path.exists(path):
        raise LabError(f"There is no file or folder {str(path)!r}.")
    place = path.as_posix()
    with reading(f"The config of {place!r}"):
        config = transformers.AutoConfig.from_pretrained(place, trust_remote_code=False)
    return config, None if os.path.isfile(path) else place


class Checkpoint:
    """The weights in a folder or on the hub, by their names within the decoder."""

    def __init__(self, place: str, config: Config) -> None:
        self.place = place
        self._readers: dict[str, Callable[[], torch.Tensor]] = {}
        if self._find("adapter_config.json"):
            raise LabError(
                f"{place!r} holds a PEFT adapter, which changes its weights. Merge it with "
                "merge_and_unload(), and save the result to a new folder."
            )
        found: dict[str, Callable[[], torch.Tensor]] = {}
        with reading(f"The weights of {place!r}"):
            for path in self._weight_files(getattr(config, "transformers_weights", None)):
                found |= _readers(path)
        for name in sorted(found, key=len):  # if two names meet, the fuller one counts
            self._readers[_WRAPPERS.sub("", name)] = found[name]

    def _find(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        if os.path.isdir(self.place):
            path = Path(self.place, name)
            return path if path.is_file() else None
        with reading(f"{name} of {self.place!r}"):
            try:
                return Path(hf_hub_download(self.place, name))
            except errors.EntryNotFoundError:
                return None

    def _weight_files(self, named: str | None) -> list[Path]:
        choices = (named,) if named else _WEIGHT_FILES
        first = next(filter(None, map(self._find, choices)), None)
        if first is None:
            raise LabError(
                f"No weights were found in {self.place!r}, which should have "
                f"{' or '.join(choices)}. For random weights, pass its config.json instead."
            )
        if not first.name.endswith(".index.json"):
            return [first]
        shards = []
        for name in sorted(set(json.loads(first.read_bytes())["weight_map"].values())):
            shard = self._find(name)
            if shard is None:
                raise LabError(f"{first.name} lists {name}, and {self.place!r} lacks that file.")
            shards.append(shard)
        return shards

    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        """The result may be mapped from a file, so whoever keeps it must copy it."""
        if name not in self._readers:
            raise LabError(f"{self.place!r} has no weight {name!r}, which its config calls for.")
        with reading(f"{name!r} of {self.place!r}"):
            data = self._readers[name]()
        if data.dtype not in _PLAIN_FLOATS:
            raise LabError(
                f"{name!r} is stored as {dtypes.name(data.dtype)}, so {self.place!r} is quantized. "
                'Use the model\'s float checkpoint; weights="int4" quantizes that.'
            )
        if data.shape != shape:
            raise LabError(f"{name!r} is {tuple(data.shape)}, and the config makes it {shape}.")
        return data

    def tied_tables(self, shape: tuple[int, ...]) -> tuple[str, str]:
        """Which weights are the embedding and the output layer, if the config ties them.

        Either may stand for both. If both are stored and differ, transformers leaves them untied.
        """
        if OUTPUT_LAYER not in self._readers:
            return EMBEDDING, EMBEDDING
        if EMBEDDING not in self._readers:
            return OUTPUT_LAYER, OUTPUT_LAYER
        same = torch.equal(self.read(EMBEDDING, shape), self.read(OUTPUT_LAYER, shape))
        return EMBEDDING, EMBEDDING if same else OUTPUT_LAYER

    def generation_config(self) -> dict[str, Any]:
        path = self._find("generation_config.json")
        with reading(f"generation_config.json of {self.place!r}"):
            return dict(json.loads(path.read_bytes())) if path else {}


def _readers(path: Path) -> dict[str, Callable[[], torch.Tensor]]:
    with reading(str(path)):
        if path.suffix == ".safetensors":
            file = safetensors.safe_open(path, "pt")
            return {name: partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118
        tensors = torch.load(path, "cpu", weights_only=True)
        return {name: tensor.detach for name, tensor in tensors.items()}
