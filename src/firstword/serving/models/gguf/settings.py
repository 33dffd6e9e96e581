"""Translates a GGUF file's metadata into the keys of config.json, which the families read."""

from typing import Any

from firstword.serving.models.config import Config
from firstword.serving.models.gguf.reader import Contents
from firstword.serving.models.gguf.weights import as_tensor
from firstword.serving.models.rotary import ORIGINAL_CONTEXT

_MODEL_TYPES = {
    "llama": "llama",  # Mistral too.
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "phi3": "phi3",
    "gemma3": "gemma3_text",
}
_SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
_YARN_OPTIONS = {
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}
_GEMMA_27B_LAYERS = 62


def as_config(contents: Contents) -> Config:
    metadata, tensors = contents.metadata, contents.tensors
    model_type = metadata.choice("general.architecture", _MODEL_TYPES)
    if metadata.text("general.type", "model") != "model":
        metadata.refuse("general.type", "and not a whole model")
    prefix = metadata.text("general.architecture") + "."
    stated = {name.removeprefix(prefix): value for name, value in metadata.values.items()}
    model = Config(stated, metadata.source, prefix)
    model.forbid("expert_count", "attn_logit_softcapping", "final_logit_softcapping")
    model.forbid("rope.scaling.yarn_ext_factor", "rope.scaling.yarn_log_multiplier")
    if not model.flag("attention.causal", True):
        model.refuse("attention.causal", "and that is not a text generator")

    values: dict[str, Any] = {theirs: model.whole(name) for theirs, name in _SIZES.items()}
    hidden_size, heads = values["hidden_size"], values["num_attention_heads"]
    head_size = model.whole("attention.key_length", hidden_size // heads)
    rotated = model.whole("rope.dimension_count", head_size, most=head_size)
    values |= {
        "model_type": model_type,
        "vocab_size": len(metadata.items("tokenizer.ggml.tokens", str)),
        "num_key_value_heads": model.whole("attention.head_count_kv", heads),
        "head_dim": head_size,
        "rms_norm_eps": model.positive("attention.layer_norm_rms_epsilon"),
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "sliding_window": model.whole("attention.sliding_window", 0, least=0),
        "rope_theta": model.positive("rope.freq_base", 10_000),
        "partial_rotary_factor": min(1, (rotated + 0.5) / head_size),  # It is rounded down.
        "rope_scaling": _scaling(model, contents),
        ORIGINAL_CONTEXT: model.whole(
            "rope.scaling.original_context_length", values["max_position_embeddings"]
        ),
    }
    if model_type == "gemma3_text":
        values |= _gemma(model, values)
    return Config(values, metadata.source)


def _scaling(model: Config, contents: Contents) -> dict[str, Any]:
    """Llama 3's scaling and LongRoPE both come as tensors, of a divisor for each frequency."""
    divisors = {}
    for name in ("rope_freqs", "rope_factors_short", "rope_factors_long"):
        if stored := contents.tensors.get(f"{name}.weight"):
            tensor = as_tensor(stored, model.source)
            divisors[name] = tensor.rows(0, tensor.shape[0]).tolist()
    if divisors:
        return {
            "rope_type": "longrope",
            "short_factor": divisors.get("rope_factors_short", divisors.get("rope_freqs")),
            "long_factor": divisors.get("rope_factors_long", divisors.get("rope_freqs")),
            "attention_factor": model.positive("rope.scaling.attn_factor", 1),
        }
    kinds = {"none": "default", "linear": "linear", "yarn": "yarn"}
    return {
        "rope_type": model.choice("rope.scaling.type", kinds, "linear"),
        "factor": model.number("rope.scaling.factor", model.number("rope.scale_linear", 1)) or 1,
        **{theirs: model.values.get(name) for theirs, name in _YARN_OPTIONS.items()},
    }


def _gemma(model: Config, values: dict[str, Any]) -> dict[str, Any]:
    # The file does not say how attention is scaled, so, like llama.cpp, we go by the model's size.
    is_27b = values["num_hidden_layers"] == _GEMMA_27B_LAYERS
    share = values["hidden_size"] // values["num_attention_heads"]
    own: dict[str, Any] = {
        "query_pre_attn_scalar": share if is_27b else values["head_dim"],
        "rope_local_base_freq": model.positive("rope.freq_base_swa", 10_000),
    }
    pattern = "attention.sliding_window_pattern"
    if isinstance(slides := model.values.get(pattern), list):
        return own | {"layer_types": [f"{'sliding' if s else 'full'}_attention" for s in slides]}
    return own | {"sliding_window_pattern": model.whole(pattern, 6)}
