"""Tiny random language models, whose tokens depend on every position and on the window."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

ALPHABET = [chr(code) for code in range(33, 127)]
VOCABULARY, WINDOW, CONTEXT, CHUNK = len(ALPHABET) + 1, 6, 32, 4
END = VOCABULARY - 1

_SIZES = {
    "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 64,
}  # fmt: skip
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_UNTIED = {"tie_word_embeddings": False}
_SCALED = {"factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 100.0}
_LLAMA3 = _SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama": _SIZES | {"rope_parameters": _LLAMA3, "tie_word_embeddings": True},
    "qwen2": _SIZES | _MIXED | {"use_sliding_window": True},
    "qwen3": _SIZES | {"head_dim": 32, "rope_parameters": _SCALED | {"rope_type": "yarn"}},
    "gemma2": _SIZES | _MIXED | _UNTIED | {
        "attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0, "query_pre_attn_scalar": 8,
    },
    "gemma3_text": _SIZES | _MIXED | _UNTIED | {
        "num_key_value_heads": 1, "query_pre_attn_scalar": 16,
    },
    "phi3": _SIZES | {"sliding_window": WINDOW, "partial_rotary_factor": 0.5},
    "mistral": _SIZES | {"sliding_window": WINDOW},
    "gpt2": {
        "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 64,
        "scale_attn_by_inverse_layer_idx": True,
    },
}  # fmt: skip


def scaled(model, seed=0):
    """With transformers' own small weights, attention is flat and the last token decides."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        is_table = "embed" in name or "wte" in name
        if weight.dim() == 1:
            weight.data += noise * 0.1
        else:
            weight.data.copy_(noise * (0.125 if is_table else 1.3 * weight.shape[-1] ** -0.5))
    return model.eval()


def tiny(family, **changes):
    tokens = {
        "vocab_size": VOCABULARY,
        "bos_token_id": END,
        "eos_token_id": END,
        "pad_token_id": END,
    }
    config = transformers.AutoConfig.for_model(
        family, **FAMILIES.get(family, _SIZES) | tokens | changes
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.generation_config.eos_token_id = 999  # So that no answer ends early.
    return scaled(model)


def tokenizer(extra=0):
    """A token for each character."""
    letters = [*ALPHABET, "</s>", *(f"<{n}>" for n in range(extra))]
    core = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


def random_tokens(count, seed=1):
    return torch.randint(
        len(ALPHABET), [count], generator=torch.Generator().manual_seed(seed)
    ).tolist()


@torch.no_grad()
def greedy(model, prompt, count):
    """`generate`'s tokens, and the logits that each was picked from."""
    settings = {"return_dict_in_generate": True, "output_logits": True, "do_sample": False}
    given = torch.tensor([prompt])
    found = model.generate(
        given, attention_mask=torch.ones_like(given), max_new_tokens=count, **settings
    )
    return found.sequences[0, len(prompt) :].tolist(), torch.cat(found.logits)
