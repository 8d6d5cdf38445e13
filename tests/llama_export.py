"""Export a Llama with random weights through ExecuTorch's own `export_llama -V`.

Arguments after `--` go to `export_llama`. This one has the shape of SmolLM2-135M, in fp16:

    python tests/llama_export.py llama.pte --n_layers 30 --dim 576 --n_heads 9 --n_kv_heads 3 \\
        --hidden_dim 1536 --vocab_size 49152 --context 2048 --max_prompt 513 -- --vulkan-force-fp16
"""

import argparse
import json
import math
import sys
import tempfile
from pathlib import Path

import torch

SHAPE = {"dim": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "hidden_dim": 96}
SHAPE |= {"vocab_size": 72, "context": 32, "max_prompt": 16}
PERIOD = 65537
"""The weights repeat after this many, so that xz shrinks a large file to under a megabyte."""


def _random_weights(dim, n_layers, n_heads, n_kv_heads, hidden_dim, vocab_size):
    generator, keys = torch.Generator().manual_seed(0), dim // n_heads * n_kv_heads
    layer = {
        "attention.wq": (dim, dim),
        "attention.wk": (keys, dim),
        "attention.wv": (keys, dim),
        "attention.wo": (dim, dim),
        "feed_forward.w1": (hidden_dim, dim),
        "feed_forward.w2": (dim, hidden_dim),
        "feed_forward.w3": (hidden_dim, dim),
        "attention_norm": (dim,),
        "ffn_norm": (dim,),
    }
    shapes = {f"layers.{i}.{name}": s for i in range(n_layers) for name, s in layer.items()}
    weights, pattern = {}, torch.randn(PERIOD, generator=generator)
    for name, shape in (shapes | {"norm": (dim,), "output": (vocab_size, dim)}).items():
        start = int(torch.randint(PERIOD, (), generator=generator))
        noise = pattern[(start + torch.arange(math.prod(shape))) % PERIOD].view(shape)
        weights[f"{name}.weight"] = noise * shape[1] ** -0.5 if shape[1:] else 1 + 0.1 * noise
    return weights | {"tok_embeddings.weight": weights["output.weight"]}


def export_llama(path, *flags, params=None, **shape):
    """Write the file, and return the PyTorch model that it was made from, with empty caches.

    Both take tokens [1, S] and a position [1]. `params` adds to the model's params.json.
    """
    from executorch.examples.models.llama import export_llama_lib
    from executorch.extension.llm.export.config.llm_config import LlmConfig

    path, shape = Path(path).resolve(), SHAPE | shape
    context, max_prompt = shape.pop("context"), shape.pop("max_prompt")
    with tempfile.TemporaryDirectory() as folder:
        checkpoint, description = Path(folder, "weights.pth"), Path(folder, "params.json")
        torch.save(_random_weights(**shape), checkpoint)
        description.write_text(json.dumps(shape | (params or {})))
        words = ["-V", "-kv", "--use_sdpa_with_kv_cache", "-c", checkpoint, "-p", description]
        words += ["--max_seq_length", max_prompt, "--max_context_length", context]
        words += ["--output_name", path, *flags]
        arguments = export_llama_lib.build_args_parser().parse_args(map(str, words))
        export_llama_lib.export_llama(arguments)
        return export_llama_lib._prepare_for_llama_export(LlmConfig.from_args(arguments)).model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    for name, default in SHAPE.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    words = [*sys.argv[1:], "--"]
    split = words.index("--")
    options = vars(parser.parse_args(words[:split]))
    export_llama(options.pop("path"), *words[split + 1 : -1], **options)
