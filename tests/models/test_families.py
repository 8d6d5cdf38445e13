"""Each family of decoders through `lab.llama`, against transformers' logits."""

import functools
import itertools

import pytest
from decoders import TINY, TOKENS, Numbers, assert_same_logits, random_model, with_noise
from support import STORAGES, on_vulkan

import etvk_lab as lab
from etvk_lab.measure.comparison import relative_error
from etvk_lab.ops.four_bit import dequantize_4bit, quantize_4bit

pytestmark = pytest.mark.slow

WINDOW = {"sliding_window": 6}
MIXED = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
LONG_ROPE = {
    "partial_rotary_factor": 0.75,
    "max_position_embeddings": 256,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
        "long_factor": [2.0, 3.0, 5.0, 7.0, 9.0, 11.0],
    },
}
GEMMA = {
    **MIXED,
    "head_dim": 24,
    "query_pre_attn_scalar": 9,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "rope_local_base_freq": 30.0,
    "rms_norm_eps": 0.01,
}
# The model type, the config's fields, and the dispatches that its two layers add to Llama's.
MODELS = {
    "qwen2.5": ("qwen2", {**WINDOW, "use_sliding_window": True, "max_window_layers": 1}, 0),
    "qwen3": ("qwen3", {"head_dim": 32, "attention_bias": True, "tie_word_embeddings": True}, 0),
    "smollm3": ("smollm3", {**WINDOW, "use_sliding_window": True, "no_rope_layer_interval": 2}, 0),
    "mistral": ("mistral", {**WINDOW, "head_dim": 10}, 0),
    "ministral": ("ministral", {**MIXED, "head_dim": 16}, 0),
    "phi-3": ("phi3", WINDOW, 0),
    "phi-4-mini": ("phi3", {**LONG_ROPE, "original_max_position_embeddings": 128}, 0),
    "gemma-3": ("gemma3_text", {**GEMMA, "final_logit_softcapping": 3.0}, 4),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name):
        model_type, fields, _ = MODELS[name]
        model, folder = random_model(model_type, **fields), tmp_path_factory.mktemp("model")
        model.save_pretrained(folder)
        return folder, model

    return save


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("name", MODELS)
def test_chunks_and_steps_past_the_window(saved, name, storage):
    folder, model = saved(name)
    program = on_vulkan(lab.llama(folder, 100, 17, "fp32"), storage=storage)
    assert_same_logits(program, model, lengths=(5, 1, 1, 17, 1, 1))
    if storage == "buffer":
        assert len(program.dispatches) <= 2 * 5 + 2 + MODELS[name][2]


@pytest.mark.parametrize("options", [{"fuse": False}, {"align": 4, "pad": {"S": 4}}], ids=str)
def test_gemma_under_other_options(saved, options):
    folder, model = saved("gemma-3")
    program = on_vulkan(lab.llama(folder, 40, 19, "fp32"), **options)
    assert_same_logits(program, model, lengths=(9, 1))
    assert program.check(TOKENS[:, :7], 10).ok


def test_gemmas_wide_heads_keep_the_dispatch_count(tmp_path):
    model = random_model("gemma3_text", **GEMMA | {"head_dim": 256, "query_pre_attn_scalar": 256})
    model.save_pretrained(tmp_path)
    program = on_vulkan(lab.llama(tmp_path, 100, 19, "fp32"))
    assert_same_logits(program, model, lengths=(19, 1))
    assert len(program.dispatches) <= 2 * 7 + 2


def test_gemmas_residual_stream_may_pass_the_range_of_fp16(tmp_path):
    model = random_model("gemma3_text", **GEMMA)
    model.model.layers[0].post_feedforward_layernorm.weight[3] = 2e5
    model.model.layers[0].post_feedforward_layernorm.weight[4:] += 2e4
    assert model(TOKENS, output_hidden_states=True).hidden_states[1].abs().max() > 2 * 65504
    model.save_pretrained(tmp_path)
    assert_same_logits(on_vulkan(lab.llama(tmp_path, 40, 19)), model, 1e-2, (19, 1))


def test_the_text_model_of_a_gemma_with_images(tmp_path):
    import transformers

    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}
    config = transformers.Gemma3Config(
        text_config=TINY | GEMMA,
        vision_config=vision | {"num_attention_heads": 1},
        mm_tokens_per_image=4,
    )
    model = with_noise(transformers.Gemma3ForConditionalGeneration(config))
    model.save_pretrained(tmp_path)
    assert_same_logits(on_vulkan(lab.llama(tmp_path, 40, 19, "fp32")), model, lengths=(9, 1))


@pytest.mark.parametrize("storage", STORAGES)
def test_long_rotary_follows_the_length_of_the_text(tmp_path, storage):
    """Against one pass over the text so far, which is also what Phi-3's `generate` computes."""
    model = random_model("phi3", **LONG_ROPE, original_max_position_embeddings=16)
    model.save_pretrained(tmp_path)
    program = on_vulkan(lab.llama(tmp_path, 40, 19, "fp32"), storage=storage)
    for lengths in [(9, 6, 1, 1, 1), (19, 1), (9, 9, 9), (16, 3)]:
        for pos, end in itertools.pairwise([0, *itertools.accumulate(lengths)]):
            expected = model(TOKENS[:, :end]).logits[:, -1]
            assert relative_error(program(TOKENS[:, pos:end], pos), expected) < 1e-5
    prompt = TOKENS[:, :13]
    pieces = lab.generate(program, Numbers(), Numbers().decode(prompt[0].tolist()), 8)
    assert list(map(int, pieces)) == model.generate(prompt, max_new_tokens=8)[0, 13:].tolist()
    if storage == "buffer":
        assert len(program.dispatches) <= 2 * 5 + 3


@pytest.mark.parametrize(("name", "storage"), [("qwen3", "buffer"), ("phi-3", "texture")])
def test_4_bit_embeddings_and_output_layers(saved, name, storage):
    """Against transformers' model with its weights rounded to the same levels."""
    folder, _ = saved(name)
    model = random_model(MODELS[name][0], **MODELS[name][1])
    for weight in model.parameters():
        if weight.dim() == 2:
            weight.copy_(dequantize_4bit(*quantize_4bit(weight, 32), 32))
    graph = lab.llama(folder, 40, 19, "int4", quantize_embeddings=True)
    program = on_vulkan(graph, storage=storage)
    assert_same_logits(program, model, 1e-2, (19, 1))
    tables = program.tensors[program.tensors.name.str.contains("embed_tokens|lm_head.weight")]
    assert list(tables["shape"]) == [(101, 8)] * (1 if model.config.tie_word_embeddings else 2)


def test_4_bit_embeddings_need_4_bit_weights():
    with pytest.raises(lab.LabError, match='needs weights="int4"'):
        lab.llama(TINY, quantize_embeddings=True)


@pytest.mark.parametrize(
    ("model_type", "fields", "storage"),
    [
        pytest.param("gpt2", {}, "buffer", marks=pytest.mark.large),
        ("gemma2", {**WINDOW, "head_dim": 16}, "buffer"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "texture"),
    ],
)
def test_other_families_are_traced(model_type, fields, storage):
    model = random_model(model_type, **fields)
    with pytest.raises(lab.LabError, match="lab.trace_decoder"):
        lab.llama(model.config)
    program = on_vulkan(lab.trace_decoder(model, context=16, max_prompt=7), storage=storage)
    assert_same_logits(program, model, lengths=(7, 1, 6, 1))
    assert_same_logits(program, model, lengths=(1, 2))  # a new text, with no reset
    # The prompt takes two calls, and the text ends when the cache is full.
    prompt = TOKENS[:, 3:12]
    pieces = lab.generate(program, Numbers(), Numbers().decode(prompt[0].tolist()))
    assert list(map(int, pieces)) == model.generate(prompt, max_new_tokens=8)[0, 9:].tolist()


def test_long_rotary_is_traced_only_within_its_original_length():
    model = random_model("phi3", **LONG_ROPE, original_max_position_embeddings=16)
    with pytest.raises(lab.LabError, match="longrope.*context=16"):
        lab.trace_decoder(model, context=17)
    assert_same_logits(on_vulkan(lab.trace_decoder(model, 16, 7)), model, lengths=(7, 1))


def test_a_model_that_ignores_its_cache_is_refused():
    model = random_model()
    forward = model.forward
    model.forward = lambda tokens, **ignored: forward(tokens, use_cache=False)
    with pytest.raises(lab.LabError, match="does not decode with a StaticCache"):
        lab.trace_decoder(model)


@pytest.mark.large
def test_a_traced_gpt2_gives_transformers_text():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, prompt = "distilbert/distilgpt2", "The capital of France"
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name),
        AutoTokenizer.from_pretrained(name),
    )
    tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=12)
    program = on_vulkan(lab.trace_decoder(model, context=256, max_prompt=32))
    assert prompt + "".join(lab.generate(program, name, prompt, 12)) == tokenizer.decode(tokens[0])
