"""`lab.generate`: its arguments, each kind of tokenizer, and streams that take turns."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from decoders import TINY, TOKENS, Numbers
from support import on_vulkan

import etvk_lab as lab

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def program():
    with on_vulkan(lab.llama(TINY, 16, 4, "fp32")) as program:
        yield program


def reciting(tokens, vocabulary, fill=0.0):
    """A program whose greedy choice for each position is `tokens[position]`."""
    g = lab.Graph()
    length = lab.Dim("S", max=len(tokens) - 1)
    g.input("tokens", (1, length), torch.int64)
    pos = g.scalar("pos", min=0, max=len(tokens) - 2)
    g.state("cache", (1,))
    table = torch.nn.functional.one_hot(torch.tensor(tokens), vocabulary) + fill
    g.output(g.op("narrow", table, 0, pos.size + length, 1))
    return on_vulkan(g)


def tokenizer_of(kind):
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    def numbered(pieces):
        return {piece: number for number, piece in enumerate(pieces)}

    if kind == "metaspace":
        inner = Tokenizer(models.WordLevel(numbered(f"▁w{n}" for n in range(8))))
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    elif kind == "byte fallback":  # Llama 2's
        pieces = ["▁", *"abc", *(f"<0x{n:02X}>" for n in range(256))]
        inner = Tokenizer(models.BPE(numbered(pieces), [], byte_fallback=True))
        spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        inner.normalizer = normalizers.Sequence(spaces)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    elif kind == "word piece":
        inner = Tokenizer(models.WordPiece(numbered(["a", "b", "##c", "'", "s", "."])))
        inner.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        inner.decoder = decoders.WordPiece(cleanup=False)
    else:
        inner = Tokenizer(models.BPE(numbered(sorted(pre_tokenizers.ByteLevel.alphabet())), []))
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = decoders.ByteLevel()
    tidy = kind == "word piece"
    return PreTrainedTokenizerFast(tokenizer_object=inner, clean_up_tokenization_spaces=tidy)


@pytest.mark.parametrize(
    ("kind", "prompt", "continuation"),
    [
        ("metaspace", "w3", " w5 w1"),
        ("byte fallback", "a", "  b é🙂c"),
        ("byte fallback", "a 日本", "語 b"),
        ("byte fallback", "a  ", " b"),
        ("word piece", "a b", "c a's b a's."),
        ("byte level", "é🙂", "日 a\n"),
    ],
)
def test_the_pieces_continue_the_prompts_text(kind, prompt, continuation):
    tokenizer = tokenizer_of(kind)
    program = reciting(tokenizer.encode(prompt + continuation), len(tokenizer))
    assert "".join(lab.generate(program, tokenizer, prompt, None)) == continuation


def test_a_text_that_stops_within_a_character_says_so():
    tokenizer = tokenizer_of("byte level")
    program = reciting(tokenizer.encode("ab🙂"), len(tokenizer))
    assert list(lab.generate(program, tokenizer, "a", 3)) == ["b", "\N{REPLACEMENT CHARACTER}"]


def test_streams_that_take_turns_keep_their_own_texts(program):
    def stream(prompt):
        return lab.generate(program, Numbers(), prompt, 6, temperature=0.5)

    prompts = ["5 6 13 2 8", "70 1"]
    alone = [tuple(stream(prompt)) for prompt in prompts]
    assert alone[0] != alone[1]
    assert list(zip(*zip(*map(stream, prompts), strict=True), strict=True)) == alone
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(tuple, map(stream, prompts))) == alone
    for disturb in (program.reset, lambda: program(TOKENS[:, :4], 0)):
        assert tuple((piece, disturb())[0] for piece in stream(prompts[0])) == alone[0]


def test_an_undisturbed_stream_takes_one_call_a_token(program):
    before = program.state_version
    assert len(list(lab.generate(program, Numbers(), "5 6", 7))) == 7
    assert program.state_version - before == 1 + 7  # and one reset


def test_arguments_at_their_limits(program):
    def pieces(**how):
        return list(lab.generate(program, Numbers(), "5 6 13", **how))

    whole = pieces(max_tokens=None)
    assert len(whole) == 16 - 3 + 1
    assert pieces(max_tokens=0) == []
    assert pieces(max_tokens=np.int64(2), seed=np.int64(-1)) == whole[:2]
    assert pieces(temperature=1e-320) == whole
    assert pieces(eos_token_id=np.array([int(whole[0])])) == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("max_tokens", value) for value in (-1, 2.5, "3")],
        *[("temperature", value) for value in (-1, float("nan"), float("inf"), None, "1")],
        *[("seed", value) for value in (None, 0.5, 2**64)],
        *[("prompt", value) for value in (None, "", b"5", [5], ["5"], [{}], {"role": "user"})],
        ("eos_token_id", "end"),
        ("tokenizer", None),
        ("program", lab.Graph()),
    ],
)
def test_a_bad_argument_is_refused_at_once(program, name, value):
    arguments = {"program": program, "tokenizer": Numbers(), "prompt": "5 6", name: value}
    with pytest.raises(lab.LabError, match=name.replace("program", "lab.compile")):
        lab.generate(**arguments)


def test_messages_need_a_template_that_takes_them(program):
    tokenizer, messages = tokenizer_of("metaspace"), [{"role": "user", "content": "w1"}]
    with pytest.raises(lab.LabError, match="no chat template"):
        lab.generate(program, tokenizer, messages)
    tokenizer.chat_template = "{{ raise_exception('Roles must alternate') }}"
    with pytest.raises(lab.LabError, match="Roles must alternate"):
        lab.generate(program, tokenizer, messages)


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_give_no_text(temperature):
    with pytest.raises(lab.LabError, match="not finite"):
        next(lab.generate(reciting([1, 2, 3], 4, torch.nan), Numbers(), "1", 1, temperature))
