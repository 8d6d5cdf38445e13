"""Records the sweeps that the notebooks show beside the reader's own.

    python scripts/record_sweeps.py data --label h100

Each builder is the same, word for word, as in its notebook. A test keeps them so.
"""

import argparse
import time
from pathlib import Path

import etvk_lab as lab


def image_softmax():
    g = lab.Graph()
    x = g.input("x", (1, 3, lab.Dim("H", max=2048), 512))
    g.output(g.op("softmax", x, -1, name="softmax"))
    return g


def attention(S, context):
    g = lab.Graph()
    q = g.input("q", (1, S, 32, 64))
    k, v = (g.input(name, (1, S, 8, 64)) for name in "kv")
    caches = [g.state(name, (1, context, 8, 64)) for name in ("k_cache", "v_cache")]
    g.output(g.op("sdpa_with_kv_cache", q, k, v, *caches, g.scalar("pos"), name="sdpa"))
    return g


def decoder(width, weights):
    config = {
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_attention_heads": width // 64,
        "num_key_value_heads": width // 128,
        "num_hidden_layers": 2,
        "vocab_size": 2048,
    }
    return lab.llama(config, context=128, max_prompt=32, weights=weights)


STORAGES = ["buffer", "texture"]
SWEEPS = {
    "packing": lambda: lab.sweep(
        image_softmax,
        H=[32, 128, 512, 2048],
        storage=STORAGES,
        packing=["width", "height", "channels"],
    ),
    "decode": lambda: lab.sweep(
        attention(1, 4096), pos=[0, *range(511, 4096, 512)], attention=["staged", "flash"]
    ),
    "align": lambda: lab.sweep(
        attention(lab.Dim("S", max=32), 64), S=range(1, 25), storage=STORAGES, align=[1, 4]
    ),
    "llama": lambda: lab.sweep(
        decoder, width=[128, 256, 1024, 2048], weights=["fp32", "fp16", "int4"], S=1
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="where LABEL-NAME.csv goes")
    parser.add_argument("--label", required=True, help="a short name for the device")
    parser.add_argument("--only", nargs="+", choices=SWEEPS, default=list(SWEEPS))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print(lab.devices())
    faults = 0
    for name in arguments.only:
        start, table = time.perf_counter(), SWEEPS[name]()
        path = arguments.folder / f"{arguments.label}-{name}.csv"
        table.to_csv(path, index=False, float_format="%.5g")
        bad = table[table["error"].notna() | (table["cpu_nodes"] > 0)]
        print(f"{path}: {len(table)} points in {time.perf_counter() - start:.0f} s")
        if len(bad):
            print(f"These failed, or ran in part on the CPU:\n{bad.to_string()}")
        faults += len(bad)
    return int(faults > 0)


if __name__ == "__main__":
    raise SystemExit(main())
