"""A whole Llama decoder, from a Hugging Face name, folder or config."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ..base.errors import LabError, check_choice
from ..base.sizes import Dim
from ..graph.graph import Graph
from ..graph.nodes import Value
from ..ops.linear import quantize_4bit
from .decoder import Decoder, rotary_angles

Source = Callable[[str, tuple[int, ...]], torch.Tensor]
_GROUP_SIZE = 32


def llama(model: Any, context: int = 2048, max_prompt: int = 512, weights: str = "fp16") -> Graph:
    """A decoder with its KV cache. It maps tokens [1, S] at `pos` to the last one's logits [1, V].

    `model` is a Hugging Face name or a folder. A bare config (an object, a dict or the path of a
    JSON file) gives seeded random weights. "int4" quantises the layers' linears in groups of 32,
    and keeps the rest in fp16.
    """
    check_choice("value of weights=", weights, ("fp16", "fp32", "int4"))
    for name, count in (("context", context), ("max_prompt", max_prompt)):
        if not isinstance(count, int) or count < 1:
            raise LabError(f"{name} must be an int of at least 1; got {count!r}.")
    config, source = _open(model)
    dtype = torch.float32 if weights == "fp32" else torch.float16
    graph = Graph()
    tokens = graph.input("tokens", (1, Dim("S", max=min(max_prompt, context))), torch.int64)
    pos = graph.scalar("pos")

    def weight(name: str, shape: tuple[int, ...]) -> Value:
        return graph.constant(name, source(f"model.{name}", shape).to(dtype))

    def linear(x: Value, name: str, outputs: int) -> Value:
        shape = (outputs, x.shape[-1])
        biased = config.attention_bias if "self_attn" in name else config.mlp_bias
        bias = weight(f"{name}.bias", (outputs,)) if biased else None
        if weights != "int4" or shape[1] % _GROUP_SIZE:
            return graph.op("linear", x, weight(f"{name}.weight", shape), bias, name=name)
        packed, scales = quantize_4bit(source(f"model.{name}.weight", shape), _GROUP_SIZE)
        stored = (
            graph.constant(f"{name}.weight", packed),
            graph.constant(f"{name}.scales", scales.to(dtype)),
        )
        return graph.op("linear_q4gsw", x, *stored, _GROUP_SIZE, bias, name=name)

    cos, sin = map(graph.constant, ("cos", "sin"), _rotary_tables(config, context))
    decoder = Decoder(
        graph,
        config.num_attention_heads,
        config.num_key_value_heads,
        config.head_dim,
        config.intermediate_size,
        context,
        config.rms_norm_eps,
        weight,
        linear,
        lambda q, k, name: graph.op("apply_rotary_emb_hf", q, k, cos, sin, pos, name=name),
    )
    table_shape = (config.vocab_size, config.hidden_size)
    table = weight("embed_tokens.weight", table_shape)
    x = graph.op("embedding", table, tokens, name="embedding")
    for index in range(config.num_hidden_layers):
        x = decoder.layer(x, pos, f"layers.{index}.")
    x = decoder.norm(graph.op("select", x, 1, -1, name="select_last"), "norm")
    if not config.tie_word_embeddings:
        table = graph.constant("lm_head.weight", source("lm_head.weight", table_shape).to(dtype))
    graph.output(graph.op("linear", x, table, name="lm_head"))
    return graph


def _rotary_tables(config: Any, context: int) -> tuple[torch.Tensor, torch.Tensor]:
    # Importing transformers' own rotary layer would take seconds.
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    kind, depth = config.rope_parameters["rope_type"], config.head_dim
    if kind in ("dynamic", "longrope"):
        raise LabError(f"RoPE of type {kind!r} has no fixed table. Use lab.trace.")
    if kind == "default":
        exponents = torch.arange(0, depth, 2).float() / depth
        frequencies, scale = 1 / config.rope_parameters["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    angles = rotary_angles(context, frequencies).repeat(1, 2)
    return angles.cos() * scale, angles.sin() * scale


def _open(model: Any) -> tuple[Any, Source]:
    try:
        import transformers
    except ImportError as error:
        raise LabError("lab.llama needs transformers: pip install transformers.") from error

    source: Source | None = None
    if isinstance(model, str | os.PathLike):
        try:
            config = transformers.AutoConfig.from_pretrained(os.fspath(model))
        except (OSError, ValueError) as error:
            raise LabError(f"No model could be opened at {os.fspath(model)!r}: {error}") from error
    elif isinstance(model, Mapping):
        config = transformers.AutoConfig.for_model(**{"model_type": "llama", **model})
    elif isinstance(model, transformers.PretrainedConfig):
        config = model
    else:
        raise LabError(f"lab.llama takes a name, a folder or a config; got {type(model).__name__}.")
    if config.model_type != "llama" or config.hidden_act != "silu":
        raise LabError(
            f"lab.llama builds Llama decoders with SiLU, and this is a {config.model_type!r}. "
            "Use lab.trace for other architectures."
        )
    if isinstance(model, str | os.PathLike) and not Path(model).is_file():
        source = _stored_weights(os.fspath(model))
    return config, source or _random_weights()


def _stored_weights(model: str) -> Source:
    from huggingface_hub import snapshot_download
    from safetensors import SafetensorError, safe_open

    files: dict[str, Any] = {}
    try:
        folder = model
        if not Path(model).is_dir():
            folder = snapshot_download(model, allow_patterns="model*.safetensors")
        for path in sorted(Path(folder).glob("model*.safetensors")):
            file = safe_open(path, "pt")
            files |= dict.fromkeys(file.keys(), file)
    except (OSError, SafetensorError) as error:
        raise LabError(f"The weights of {model!r} could not be read: {error}") from error

    def read(name: str, shape: tuple[int, ...]) -> torch.Tensor:
        if name not in files:
            raise LabError(
                f"{model!r} has no {name!r} in its model*.safetensors files. For random weights, "
                "pass its config.json instead."
            )
        data = files[name].get_tensor(name)
        if data.shape != shape:
            raise LabError(f"{name!r} is {tuple(data.shape)}, and the config makes it {shape}.")
        return data

    return read


def _random_weights() -> Source:
    generator = torch.Generator().manual_seed(0)

    def draw(name: str, shape: tuple[int, ...]) -> torch.Tensor:
        # Scaled so that every layer keeps activations near 1.
        mean, spread = (1.0, 0.1) if "norm" in name else (0.0, shape[-1] ** -0.5)
        return torch.empty(shape).normal_(mean, spread, generator=generator)

    return draw
