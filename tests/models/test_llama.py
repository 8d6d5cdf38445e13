"""Llama blocks and whole decoders, against transformers."""

import pytest
import torch
from decoders import TINY, assert_same_logits, random_model
from support import STORAGES, assert_close, layout_id, on_vulkan

import etvk_lab as lab

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "Explain in a few sentences why the sky is blue."}]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A folder with a random model that has biases, scaled RoPE and an output layer of its own."""
    scaling = {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 16,
        "rope_theta": 500.0,
    }
    model = random_model(attention_bias=True, mlp_bias=True, rope_parameters=scaling)
    folder = tmp_path_factory.mktemp("modèle à part")
    model.save_pretrained(folder)
    return folder, model


OPTIONS = [
    {},
    {"fuse": False, "reuse_memory": False},
    {"storage": "texture", "align": 4, "pad": {"S": 8}},
    {"storage": "texture", "packing": "channels"},
    {"precision": "fp16", "pad": {"S": 4}},
    {"precision": "fp16", "limits": lab.Limits(without={"fp16", "int8", "subgroups"})},
]


@pytest.mark.slow
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: layout_id({k: k for k in options}))
def test_a_folder_matches_transformers(tiny, options):
    folder, model = tiny
    program = on_vulkan(lab.llama(folder, context=40, max_prompt=19, weights="fp32"), **options)
    assert_same_logits(program, model, 1e-2 if "precision" in options else 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["fp16", "int4"])
def test_a_decode_step_takes_five_dispatches_a_layer(weights):
    program = on_vulkan(lab.llama({**TINY, "tie_word_embeddings": True}, 256, 8, weights))
    assert program.check(torch.tensor([[5]]), 0).ok
    assert len(program.dispatches) == 2 * 5 + 2
    assert program.tensors.name.str.contains("embed_tokens").sum() == 1


def test_bad_requests_are_named(tmp_path):
    with pytest.raises(lab.LabError, match="Did you mean 'int4'"):
        lab.llama(TINY, weights="int8")
    with pytest.raises(lab.LabError, match="lab.trace"):
        lab.llama({"model_type": "gpt2"})
    (tmp_path / "config.json").write_text(
        '{"model_type": "llama", "vocab_size": 8, "hidden_size": 32}'
    )
    with pytest.raises(lab.LabError, match="safetensors"):
        lab.llama(tmp_path)


@pytest.fixture(scope="module")
def smol():
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    return model.eval().requires_grad_(False), transformers.AutoTokenizer.from_pretrained(SMOL)


@pytest.mark.slow
@pytest.mark.parametrize("storage", STORAGES)
def test_smollm_layer_0(smol, storage):
    model, tokenizer = smol
    tokens = tokenizer(
        "The quick brown fox jumps over the lazy dog, and then it runs away.", return_tensors="pt"
    ).input_ids
    expected = model(tokens, output_hidden_states=True).hidden_states[1]
    whole = lab.llama(SMOL, context=64, max_prompt=11, weights="fp32")
    layer = whole.nodes[: [node.name for node in whole.nodes].index("layers.0.mlp_add") + 1]
    program = on_vulkan(whole.derive(layer, layer[-1].outputs), storage=storage, align=4)
    steps = [program(tokens[:, :11], 0)]
    steps += [program(tokens[:, pos : pos + 1], pos) for pos in range(11, tokens.shape[1])]
    assert len(steps) > 4
    assert_close(torch.cat(steps, 1), expected)


@pytest.mark.slow
def test_smollm_gives_the_same_greedy_tokens(smol):
    model, tokenizer = smol
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    expected = model.generate(**prompt, max_new_tokens=32, do_sample=False)[0, -32:]
    with on_vulkan(lab.llama(SMOL, context=128, max_prompt=32, weights="fp32")) as program:
        pieces = list(lab.generate(program, tokenizer, QUESTION, max_tokens=32))
    assert pieces == [tokenizer.decode(token) for token in expected]


@pytest.mark.large
@pytest.mark.parametrize("weights", ["fp16", "int4"])
def test_smollm_stays_readable(smol, weights):
    """Readable means that the fp32 model finds the text likely."""
    model, tokenizer = smol
    with on_vulkan(lab.llama(SMOL, context=128, max_prompt=64, weights=weights)) as program:
        text = "".join(lab.generate(program, tokenizer, QUESTION, max_tokens=32))
    print(text)
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    ).input_ids
    answer = tokenizer(text, return_tensors="pt").input_ids
    logits = model(torch.cat((prompt, answer), 1)).logits[0, prompt.shape[1] - 1 : -1]
    assert answer.shape[1] > 15
    assert torch.nn.functional.cross_entropy(logits, answer[0]) < 1.5


@pytest.mark.slow
def test_smollm_fits_in_360_mib():
    with on_vulkan(lab.llama(SMOL, context=2048, max_prompt=512, weights="fp16")) as program:
        program(torch.tensor([[1]]), 0)
        assert program.memory.peak_bytes <= 360 << 20
