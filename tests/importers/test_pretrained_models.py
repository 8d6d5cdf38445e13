"""Real models run whole on Vulkan, and match PyTorch."""

import pytest
import torch
from support import STORAGES, as_list, on_vulkan

import etvk_lab as lab
from etvk_lab.measure.comparison import relative_error

pytestmark = pytest.mark.slow

SENTENCES = ["A texel holds four numbers.", "Padding lanes may hold anything at all, even NaN."]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def transformers():
    import transformers

    return transformers


def assert_matches(found, expected):
    assert len(as_list(found)) == len(expected)
    for ours, theirs in zip(as_list(found), expected, strict=True):
        assert relative_error(ours, theirs.detach()) < 1e-3


def assert_checks(program, *inputs):
    """In fp32 and in fp16. Buffers stand for both storages, as a check takes several calls."""
    if program.options.storage == "buffer":
        with on_vulkan(program.graph, storage="buffer", precision="fp16") as halved:
            for report in (program.check(*inputs), halved.check(*inputs)):
                print(f"{report}; outputs {report.output_error:.1e}")
                assert report.ok and "the traced module" in report.compared_with, report


def with_cache(output):
    layers = output.past_key_values.layers
    return [output.logits, *(x for layer in layers for x in (layer.keys, layer.values))]


@pytest.mark.parametrize("storage", ["buffer", pytest.param("texture", marks=pytest.mark.large)])
def test_minilm(transformers, storage):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    axes = {0: torch.export.Dim("B", max=4), 1: torch.export.Dim("S", max=32)}
    program = on_vulkan(lab.trace(model, batch, dict.fromkeys(batch, axes)), storage=storage)
    for inputs in (batch, tokenizer("Hello", return_tensors="pt")):
        assert_matches(program(*inputs.values()), model(**inputs).to_tuple())
    assert_checks(program, *batch.values())


@pytest.fixture
def llama(transformers):
    config = transformers.LlamaConfig(
        vocab_size=97,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        initializer_range=0.2,
    )
    return transformers.LlamaForCausalLM(config).eval()


def test_llama_with_a_static_cache(transformers, llama):
    cache = transformers.StaticCache(llama.config, max_cache_len=8)
    cache.early_initialization(1, 2, 8, torch.float32, "cpu")
    ids = torch.randint(97, (1, 3))
    program = on_vulkan(lab.trace(lambda ids: llama(ids, past_key_values=cache).logits, ids[:, :1]))
    steps = [program(token) for token in ids.split(1, dim=1)]
    assert_matches(torch.cat(steps, 1), [llama(ids).logits])


def test_llama_with_a_dynamic_length(llama):
    example = {"input_ids": torch.randint(97, (1, 5))}
    graph = lab.trace(llama, example, {"input_ids": {1: lab.Dim("S", max=24)}})
    assert "lm_head.weight" not in graph.values or "model.embed_tokens.weight" not in graph.values
    program = on_vulkan(graph, pad={"S": 4})
    for length in (24, 7, 1):
        ids = torch.randint(97, (1, length))
        assert_matches(program(ids), with_cache(llama(ids)))
    assert program.check().ok


@pytest.mark.large
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_image_classifiers(transformers, name, storage):
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    image = torch.randn(1, 3, 224, 224)
    with on_vulkan(lab.trace(model, image), storage=storage) as program:
        assert_matches(program(image), [model(image).logits])
        assert_checks(program, image)


@pytest.mark.large
@pytest.mark.parametrize("storage", STORAGES)
def test_distilgpt2(transformers, storage):
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = [tokenizer(text, return_tensors="pt").input_ids for text in SENTENCES]
    graph = lab.trace(model, prompts[0], [{1: lab.Dim("S", max=32)}])
    with on_vulkan(graph, storage=storage) as program:
        for ids in prompts:
            assert_matches(program(ids), with_cache(model(ids)))
        assert_checks(program, ids)


@pytest.mark.large
@pytest.mark.parametrize("storage", STORAGES)
def test_whisper_encoder(transformers, storage):
    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    features = torch.randn(1, 80, 3000).mul(0.3)
    with on_vulkan(lab.trace(encoder, features), storage=storage) as program:
        assert_matches(program(features), encoder(features).to_tuple())
        assert_checks(program, features)
