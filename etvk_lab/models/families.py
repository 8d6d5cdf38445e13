"""How each family of decoders differs from Llama, and what its config asks of the builder."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch

from ..base.errors import LabError
from .checkpoint import Config, reading
from .decoder import rotary_angles

_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")
_FULL, _SLIDING = "full_attention", "sliding_attention"
_TRACE = (
    "Trace the model instead: graph = "
    "lab.trace_decoder(AutoModelForCausalLM.from_pretrained(name)). lab.generate takes its program."
)


@dataclass(frozen=True)
class Family:
    """What transformers' class for a `model_type` does. The defaults are the plainest decoder's."""

    bias_flags: tuple[str, ...] = ()
    """The fields of the config that give linears a bias."""
    always_biased: tuple[str, ...] = ()
    windows: Literal["none", "all", "layer_types"] = "none"
    """Which layers have `sliding_window`."""
    head_norms: bool = False
    """Each head of Q and K has an RMS norm before the rotary embedding."""
    skips_rotary: bool = False
    """Layers with a 0 in `no_rope_layers` have no rotary embedding."""
    partial_rotary: bool = False
    fused_projections: bool = False
    """Q, K and V are stored as one matrix, and gate and up as another."""
    gemma: bool = False
    """Norms multiply by 1 + weight, and also follow the attention and the MLP. The embedding, the
    scores and the logits have scales, and each type of layer has its own rotary embedding."""


FAMILIES = {
    "llama": Family(("attention_bias", "mlp_bias")),
    "mistral": Family(windows="all"),
    "ministral": Family(windows="layer_types"),
    "qwen2": Family(always_biased=_ATTENTION[:3], windows="layer_types"),
    "qwen3": Family(("attention_bias",), windows="layer_types", head_norms=True),
    "smollm3": Family(("attention_bias", "mlp_bias"), windows="layer_types", skips_rotary=True),
    "phi3": Family(windows="all", partial_rotary=True, fused_projections=True),
    "gemma3_text": Family(("attention_bias",), windows="layer_types", head_norms=True, gemma=True),
}

# By transformers' name: the op, and its arguments after the tensor.
_ACTIVATIONS: dict[str, tuple[str, dict[str, str]]] = {
    "silu": ("silu", {}),
    "swish": ("silu", {}),
    "relu": ("relu", {}),
    "gelu": ("gelu", {}),
    "gelu_new": ("gelu", {"approximate": "tanh"}),
    "gelu_pytorch_tanh": ("gelu", {"approximate": "tanh"}),
}

# Fields that change the result, and the values at which they do nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "is_causal": (True,),
    "use_bidirectional_attention": (None, False),
    "attn_logit_softcapping": (None,),
    "attention_chunk_size": (None,),
}
_COUNTS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)


class Architecture:
    """A config, checked and put in the builder's terms. What it cannot honour, it refuses."""

    def __init__(self, config: Config, context: int) -> None:
        self.context, self.tied = context, bool(getattr(config, "tie_word_embeddings", False))
        with_images = config.model_type == "gemma3"
        self.config = text = config.text_config if with_images else config
        if text.model_type not in FAMILIES:
            raise LabError(
                f"lab.llama builds the model types {', '.join(FAMILIES)} and gemma3, and this is "
                f"a {config.model_type!r}. {_TRACE}"
            )
        self.family = family = FAMILIES[text.model_type]
        _refuse_unsupported(config)
        _refuse_unsupported(text)
        for name in _COUNTS:
            _positive(name, getattr(text, name), int)
        self.head_dim = getattr(text, "head_dim", None) or (
            text.hidden_size // text.num_attention_heads
        )
        _positive("head_dim", self.head_dim, int)
        _positive("rms_norm_eps", text.rms_norm_eps, float)
        if text.num_attention_heads % text.num_key_value_heads:
            raise LabError("num_attention_heads must be a multiple of num_key_value_heads.")

        flags = {"attention_bias": _ATTENTION, "mlp_bias": _MLP}
        self.biased = set(family.always_biased).union(
            *(flags[flag] for flag in family.bias_flags if getattr(text, flag))
        )
        field = "hidden_activation" if family.gemma else "hidden_act"
        if getattr(text, field) not in _ACTIVATIONS:
            raise _refusal(field, getattr(text, field))
        self.activation = _ACTIVATIONS[getattr(text, field)]
        self.layer_types = self._layer_types()
        self.rotates = (
            self._for_each_layer("no_rope_layers")
            if family.skips_rotary
            else [True] * text.num_hidden_layers
        )
        self.short_limit = self._short_limit()
        """The longest text that takes long rotary's short factors, if the context is longer."""
        self.score_scale = self.logit_cap = None
        if family.gemma:
            scalar = _positive("query_pre_attn_scalar", text.query_pre_attn_scalar, float)
            self.score_scale, self.logit_cap = scalar**-0.5, text.final_logit_softcapping
        if self.logit_cap is not None:
            _positive("final_logit_softcapping", self.logit_cap, float)
            if with_images:  # transformers applies it in the text model only
                raise _refusal("final_logit_softcapping", self.logit_cap)

    def _for_each_layer(self, field: str) -> list[Any]:
        values, count = list(getattr(self.config, field)), self.config.num_hidden_layers
        if len(values) < count:
            raise LabError(f"The config's {field} has {len(values)} entries for {count} layers.")
        return values[:count]

    def _layer_types(self) -> list[str]:
        config, windows = self.config, self.family.windows
        window = getattr(config, "sliding_window", None)
        if windows == "layer_types":
            types = self._for_each_layer("layer_types")
        else:
            slides = windows == "all" and window is not None
            types = [_SLIDING if slides else _FULL] * config.num_hidden_layers
            # transformers' caches obey these two fields even where its masks do not.
            if (stated := getattr(config, "layer_types", None)) and set(stated) != set(types):
                raise _refusal("layer_types", stated)
            unused = window is not None and not slides
            if unused and _positive("sliding_window", window, int) < self.context:
                raise _refusal("sliding_window", window)
        if not {_FULL, _SLIDING}.issuperset(types):
            raise _refusal("layer_types", types)
        if _SLIDING in types:
            _positive("sliding_window", window, int)
        return types

    def window(self, layer: int) -> int | None:
        """How many keys a token sees, itself included. None if it sees all that the cache holds."""
        slides = self.layer_types[layer] == _SLIDING and self.config.sliding_window < self.context
        return self.config.sliding_window if slides else None

    def rotary_type(self, layer: int) -> str | None:
        """The key of this layer's `rope_parameters`, if layers have different ones."""
        return self.layer_types[layer] if self.family.gemma else None

    def _rope(self, rotary_type: str | None) -> Any:
        parameters = self.config.rope_parameters
        return parameters[rotary_type] if rotary_type else parameters

    @reading("The config's rope_parameters")
    def _short_limit(self) -> int | None:
        field = "original_max_position_embeddings"
        ropes = map(self._rope, map(self.rotary_type, range(len(self.layer_types))))
        limits = {
            _positive(field, rope[field], int)
            for rope in ropes
            if rope["rope_type"] == "longrope" and rope[field] < self.context
        }
        if len(limits) > 1:
            raise _refusal(field, limits)
        return min(limits, default=None)

    def rotary_tables(self, rotary_type: str | None, length: int) -> tuple[torch.Tensor, ...]:
        """cos and sin, [context, the width that is rotated], for a text of this length."""
        with reading("The config's rope_parameters"):
            frequencies, scale = self._frequencies(rotary_type, length)
        if not frequencies.isfinite().all():
            raise _refusal("rope_parameters", self.config.rope_parameters)
        angles = rotary_angles(self.context, frequencies).repeat(1, 2)
        return angles.cos() * scale, angles.sin() * scale

    def _frequencies(self, rotary_type: str | None, length: int) -> tuple[torch.Tensor, float]:
        # Importing transformers' own rotary layer would take seconds.
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        config, context = self.config, self.context
        rope = self._rope(rotary_type)
        kind, share = rope["rope_type"], rope.get("partial_rotary_factor", 1.0)
        if share != 1 and not self.family.partial_rotary and kind != "proportional":
            raise _refusal("partial_rotary_factor", share)
        if kind == "default":
            width = int(self.head_dim * share)
            return 1 / rope["rope_theta"] ** (torch.arange(0, width, 2).float() / width), 1.0
        if kind not in ROPE_INIT_FUNCTIONS:
            raise _refusal("rope_type", kind)
        if kind == "dynamic" and context > config.max_position_embeddings:
            raise LabError(
                f"RoPE of type 'dynamic' changes at every step past "
                f"{config.max_position_embeddings} tokens. Keep context within that."
            )
        return ROPE_INIT_FUNCTIONS[kind](config, seq_len=length, layer_type=rotary_type)


def _refusal(field: str, value: object) -> LabError:
    return LabError(f"lab.llama cannot honour {field}={value!r} in this config. {_TRACE}")


def _refuse_unsupported(config: Config) -> None:
    if getattr(config, "quantization_config", None):
        raise LabError(
            "This config has a quantization_config, and lab.llama reads only float weights. Use "
            'the model\'s float checkpoint; weights="int4" quantizes that.'
        )
    if getattr(config, "is_heterogeneous", False):
        raise LabError(f"lab.llama cannot honour this config's per_layer_config. {_TRACE}")
    for field, neutral in _UNSUPPORTED.items():
        if (value := getattr(config, field, neutral[0])) not in neutral:
            raise _refusal(field, value)


def _positive(field: str, value: Any, kind: type) -> Any:
    if type(value) not in (int, kind) or not 0 < value < math.inf:
        raise LabError(f"The config's {field} must be a positive {kind.__name__}; got {value!r}.")
    return value
