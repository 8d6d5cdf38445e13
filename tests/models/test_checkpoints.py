"""`lab.llama` reads the weights that transformers would, and ignores nothing in a config."""

import json
import pickle

import pytest
import torch
from decoders import TINY, TOKENS, Numbers, assert_same_logits, random_model
from safetensors.torch import save_file
from support import on_vulkan, run_eagerly

import etvk_lab as lab

pytestmark = pytest.mark.slow  # for the import of transformers


@pytest.fixture(scope="module")
def model():
    return random_model(num_hidden_layers=1)


@pytest.fixture
def folder(model, tmp_path):
    model.save_pretrained(tmp_path)
    return tmp_path


def build(folder):
    return lab.llama(folder, context=32, max_prompt=8, weights="fp32")


def assert_as_transformers(graph, folder):
    from transformers import AutoModelForCausalLM

    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(TOKENS[:, :5])
    (logits,) = run_eagerly(graph, [TOKENS[:, :5], 0], {"S": 5})
    torch.testing.assert_close(logits, expected.logits[:, -1], rtol=1e-4, atol=1e-4)


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def other_weights():
    return random_model(seed=1, num_hidden_layers=1).state_dict()


def stray_files(model, folder):
    for name in ("model_old", "model.fp16", "model-00001-of-00002", "consolidated"):
        save_file(other_weights(), folder / f"{name}.safetensors")
    torch.save(other_weights(), folder / "pytorch_model.bin")


def shards_beside_stale_ones(model, folder):
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="60KB")
    save_file(other_weights(), folder / "model-00009-of-00009.safetensors")


def a_whole_file_beside_shards(model, folder):
    shards_beside_stale_ones(model, folder)
    save_file(other_weights(), folder / "model.safetensors")


def a_file_named_in_the_config(model, folder):
    save_file(other_weights(), folder / "best.safetensors")
    edit_json(folder / "config.json", transformers_weights="best.safetensors")


def a_pytorch_file(model, folder):
    (folder / "model.safetensors").unlink()
    torch.save(other_weights(), folder / "pytorch_model.bin")


def no_prefix(model, folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    save_file(model.model.state_dict(), folder / "model.safetensors")


def tied_with_only_the_output_layer(model, folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    weights = {name: data for name, data in model.state_dict().items() if "embed" not in name}
    save_file(weights, folder / "model.safetensors")


def tied_with_two_tables_that_differ(model, folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)


def bfloat16(model, folder):
    weights = {name: data.bfloat16() for name, data in model.state_dict().items()}
    save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize(
    "change",
    [
        stray_files,
        shards_beside_stale_ones,
        a_whole_file_beside_shards,
        a_file_named_in_the_config,
        a_pytorch_file,
        no_prefix,
        tied_with_only_the_output_layer,
        tied_with_two_tables_that_differ,
        bfloat16,
    ],
)
def test_the_weights_are_those_that_transformers_reads(model, folder, change):
    change(model, folder)
    assert_as_transformers(build(folder), folder)


@pytest.mark.parametrize(
    "fields",
    [
        *({"hidden_act": name} for name in ("swish", "relu", "gelu", "gelu_new")),
        {"rms_norm_eps": 0.3},
        {
            "rope_parameters": None,
            "rope_theta": 50,
            "rope_scaling": {"type": "linear", "factor": 4},
        },
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 50.0}},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 50.0}},
        {"sliding_window": 4096},
    ],
    ids=str,
)
def test_fields_that_are_honoured(folder, fields):
    edit_json(folder / "config.json", **fields)
    assert_as_transformers(build(folder), folder)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"is_causal": False}, "is_causal"),
        ({"sliding_window": 4}, "sliding_window"),
        ({"per_layer_config": {"0": {"intermediate_size": 32}}}, "per_layer_config"),
        ({"rope_parameters": {"rope_type": "novel"}}, "rope_type"),
        ({"rope_parameters": {"rope_theta": "big"}}, "rope_parameters"),
        ({"rope_parameters": {"rope_theta": -1.0}}, "rope_parameters"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        (
            {"max_position_embeddings": 16, "rope_parameters": {"type": "dynamic", "factor": 2.0}},
            "dynamic",
        ),
        (
            {"model_type": "gemma3_text", "rope_parameters": None, "attn_logit_softcapping": 50.0},
            "softcapping",
        ),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"]}, "layer_types"),
        ({"vocab_size": "50"}, "vocab_size"),
        ({"intermediate_size": -4}, "intermediate_size"),
        ({"num_key_value_heads": 0}, "num_key_value_heads"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_attention_heads": 0}, "config"),
        ({"model_type": "unheard_of"}, "unheard_of"),
    ],
    ids=str,
)
def test_fields_that_are_refused(folder, fields, named):
    edit_json(folder / "config.json", **fields)
    for source in (folder, json.loads((folder / "config.json").read_text())):
        with pytest.raises(lab.LabError, match=named):
            build(source)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.to(torch.float8_e4m3fn), "float8_e4m3fn"),
        (lambda data: data.to(torch.int8), "int8"),
        (lambda data: data[1:], "the config makes it"),
        (lambda data: data * 1e6, 'not finite as float16. Use weights="bf16"'),
        (lambda data: data * torch.nan, "faulty"),
    ],
)
def test_weights_that_are_refused(model, folder, change, message):
    weights, name = model.state_dict(), "model.layers.0.mlp.up_proj.weight"
    save_file(weights | {name: change(weights[name])}, folder / "model.safetensors")
    with pytest.raises(lab.LabError, match=f"up_proj.*{message}"):
        lab.llama(folder)


def test_missing_and_damaged_files_are_named(model, folder):
    def refused(message):
        with pytest.raises(lab.LabError, match=message):
            build(folder)

    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    refused("model.safetensors could not be read")
    save_file(model.model.state_dict(), file)
    refused("no weight 'lm_head.weight'")
    file.unlink()
    refused("No weights were found")
    model.save_pretrained(folder, max_shard_size="60KB")
    next(folder.glob("model-00002*")).unlink()
    refused("lists model-00002")
    (folder / "adapter_config.json").write_text("{}")
    refused("PEFT adapter")
    (folder / "config.json").write_text("{")
    refused("config")
    with pytest.raises(lab.LabError, match="no file or folder"):
        build(folder / "elsewhere")


@pytest.mark.parametrize("keep", [0, 1], ids=["cut", "overwritten"])
def test_a_graph_outlives_its_file(model, folder, keep):
    graph, file = build(folder), folder / "model.safetensors"
    file.write_bytes(bytes(keep * file.stat().st_size))
    assert_same_logits(on_vulkan(graph), model, lengths=[5])


def test_a_path_may_start_at_home(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    assert_as_transformers(build(f"~/{folder.name}"), folder)
    assert build(f"~/{folder.name}/config.json")["lm_head"].shape == (1, TINY["vocab_size"])


def test_generate_stops_at_any_end_token(model, folder):
    def text(graph, tokenizer=None, **how):
        pieces = lab.generate(on_vulkan(graph), tokenizer or Numbers(), "5 6 13", 8, **how)
        return list(map(int, pieces))

    whole = model.generate(torch.tensor([[5, 6, 13]]), max_new_tokens=8)[0, 3:].tolist()
    assert len(set(whole[:5])) == 5 and 100 not in whole
    graph, tokenizer = build(folder), Numbers()
    assert text(graph) == whole
    tokenizer.eos_token_id = [100, whole[1]]
    assert text(graph, tokenizer) == whole[:1]
    assert text(graph, tokenizer, eos_token_id=whole[2]) == whole[:2]

    edit_json(folder / "config.json", eos_token_id=[100, whole[3]])
    edit_json(folder / "generation_config.json", eos_token_id=[100, whole[4]])
    build(folder).save(folder / "saved.etvk")
    assert text(pickle.loads(pickle.dumps(lab.load(folder / "saved.etvk")))) == whole[:4]
    (folder / "generation_config.json").unlink()
    assert text(build(folder)) == whole[:3]
