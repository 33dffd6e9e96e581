"""Small seeded checkpoints made by transformers, and the logits that it and we get from them."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from firstword.serving.assembly import pack
from firstword.serving.backends.cpu._native import PAGE_TOKENS
from firstword.serving.backends.cpu.backend import CpuBackend
from firstword.serving.backends.cpu.kv_check import usual_kv_precision
from firstword.serving.models.architecture import Architecture
from firstword.serving.models.checkpoint import Checkpoint
from firstword.serving.models.config import Config
from firstword.serving.models.families import identify
from firstword.serving.scheduling.sampling import Sampling
from firstword.serving.scheduling.step import Draw, Segment, Step
from firstword.serving.text.vocabulary import Vocabulary
from tests.models.toy_tokenizers import END, START, TEMPLATE, byte_level

VOCABULARY = 347
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=150).tolist()
# Keys and values have 16 bits even at f32. Random weights pass rounding on more than trained ones.
TOLERANCES = {"f32": 0.004, "q8": 0.15}

_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 100,
    "intermediate_size": 141,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "bos_token_id": START,
    "eos_token_id": END,
    "pad_token_id": None,
}
_ORIGINAL = {"original_max_position_embeddings": 64}


def _longrope(kind: str, pairs: int) -> dict:
    short, long = np.linspace(1, 1.5, pairs), np.geomspace(1.2, 8, pairs)
    scaling = {"type": kind, "short_factor": short.tolist(), "long_factor": long.tolist()}
    return {"rope_scaling": scaling, **_ORIGINAL}


# Each config.json as its publisher writes it, with windows and thresholds that TOKENS goes past.
CONFIGS = {
    name: {key: value for key, value in (_SMALL | config).items() if value is not ...}
    for name, config in {
        "llama-2": {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
        "llama-3": {
            "model_type": "llama",
            "head_dim": 128,
            "tie_word_embeddings": True,
            "rope_theta": 500_000.0,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                **_ORIGINAL,
            },
        },
        "mistral": {"model_type": "mistral", "sliding_window": 37, "head_dim": 160},
        "mistral-0.3": {"model_type": "mistral", "sliding_window": None, "rope_theta": 1e6},
        "qwen2": {
            "model_type": "qwen2",
            "hidden_size": 7 * 66,
            "head_dim": ...,
            "num_attention_heads": 7,
            "num_key_value_heads": 1,
            "sliding_window": 20,
            "use_sliding_window": False,
        },
        "qwen2-windows": {
            "model_type": "qwen2",
            "hidden_size": 77,
            "sliding_window": 20,
            "use_sliding_window": True,
            "max_window_layers": 1,
        },
        "qwen3": {"model_type": "qwen3", "head_dim": ..., "hidden_size": 131},
        "qwen3-yarn": {
            "model_type": "qwen3",
            "head_dim": 80,
            "max_position_embeddings": 256,
            "rope_scaling": {"rope_type": "yarn", "factor": 4.0, **_ORIGINAL},
        },
        "phi-3": {
            "model_type": "phi3",
            "hidden_size": 2 * 96,
            "head_dim": ...,
            "num_attention_heads": 2,
            "sliding_window": 47,
            **_longrope("su", 48),
        },
        "phi-4-mini": {
            "model_type": "phi3",
            "hidden_size": 3 * 128,
            "head_dim": ...,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "partial_rotary_factor": 0.75,
            "tie_word_embeddings": True,
            **_longrope("longrope", 48),
        },
        "gemma-3": {
            "model_type": "gemma3_text",
            "head_dim": ...,
            "num_hidden_layers": 3,
            "sliding_window": 33,
            "sliding_window_pattern": 2,
            "rope_local_base_freq": 5000.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        "gemma-3-27b": {
            "model_type": "gemma3_text",
            "head_dim": 128,
            "query_pre_attn_scalar": 168,
            "num_hidden_layers": 7,
            "sliding_window": 16,
        },
    }.items()
}


def randomize(model: torch.nn.Module) -> torch.nn.Module:
    """transformers starts norms and biases where they do nothing, and attention nearly flat."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if weight.ndim == 1:
                weight += 0.3 * noise
            else:
                weight.copy_(0.6 * noise * weight.shape[-1] ** -0.5)
    return model.eval()


def make_model(config: dict) -> torch.nn.Module:
    settings = AutoConfig.for_model(**json.loads(json.dumps(config)))
    return randomize(AutoModelForCausalLM.from_config(settings, attn_implementation="eager"))


def save(model: torch.nn.Module, folder: Path, **options) -> Path:
    model.save_pretrained(folder, **options)
    byte_level().save(str(folder / "tokenizer.json"))
    text = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(text))
    return folder


def edit(path: Path, **changes) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def describe(values: dict) -> Architecture:
    family, config = identify(Config(values, "config.json"), max_context=None)
    return family.describe(config)


def their_logits(model: torch.nn.Module, tokens: list[int] = TOKENS) -> np.ndarray:
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def our_logits(checkpoint: Checkpoint, precision: str, tokens: list[int] = TOKENS) -> np.ndarray:
    """Prefills most of the tokens in two chunks, and decodes the last few one by one."""
    architecture = checkpoint.architecture
    packed = pack(checkpoint, Vocabulary(checkpoint.tokenizer), None, precision, threads=1)
    pages = len(tokens) // PAGE_TOKENS + 1
    backend = CpuBackend(architecture, packed, precision, pages, 1, usual_kv_precision(packed))
    logits = np.empty((len(tokens), architecture.vocabulary_size), np.float32)
    borders = [0, len(tokens) // 3, *range(len(tokens) - 5, len(tokens) + 1)]
    for start, stop in pairwise(borders):
        draws = [Draw(Sampling(), 0, given=0)] * (stop - start)
        segment = Segment(0, start, tokens[start:stop], range(pages), draws)
        backend.run(Step([segment]), logits[start:stop])
    return logits


def worst_error(ours: np.ndarray, theirs: np.ndarray) -> float:
    """At the position where they differ most, relative to the size of its logits."""
    return float((np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)).max())
