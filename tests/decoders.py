"""Small random decoders from transformers, and a way to hold a program to their logits."""

import torch

from etvk_lab.measure.comparison import relative_error

TINY = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 101,
    "initializer_range": 0.15,
}
TOKENS = torch.randint(101, (1, 30), generator=torch.Generator().manual_seed(0))


def random_model(model_type="llama", seed=0, **fields):
    import transformers

    torch.manual_seed(seed)
    special = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    config = transformers.AutoConfig.for_model(model_type, **TINY | special | fields)
    return with_noise(transformers.AutoModelForCausalLM.from_config(config))


def with_noise(model):
    """Norms and biases start as ones and zeros, which would hide a mix-up among them."""
    for parameter in model.eval().requires_grad_(False).parameters():
        if parameter.dim() == 1:
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def assert_same_logits(program, model, tolerance=1e-5, lengths=(19, 1, 1, 3, 5, 1)):
    expected, pos = model(TOKENS[:, : sum(lengths)]).logits.float(), 0
    for length in lengths:
        logits = program(TOKENS[:, pos : pos + length], pos)
        pos += length
        assert relative_error(logits, expected[:, pos - 1]) < tolerance


class Numbers:
    """A tokenizer whose text is the tokens' numbers."""

    eos_token_id = None

    def encode(self, text):
        return [int(word) for word in text.split()]

    def decode(self, tokens):
        return "".join(f" {token}" for token in tokens)
