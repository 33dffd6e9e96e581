"""What defines a model family, and the Llama-style decoder that each family modifies."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from firstword.serving.models.architecture import Architecture, Layer
from firstword.serving.models.config import Config
from firstword.serving.models.rotary import describe_rotary, extended_context, rotary_settings

# Well above any published model, and within what the kernels index with 32 bits.
_MOST_LAYERS = 1 << 10
_MOST_HEADS = 1 << 10
_MOST_HEADS_IN_GROUP = 48
_LARGEST_HEAD = 256
_LARGEST_HIDDEN = 1 << 16
_LARGEST_MLP = 1 << 18
_LARGEST_VOCABULARY = 1 << 22
_LONGEST_CONTEXT = 1 << 24  # A float32 holds every position up to here.

_ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}

# What transformers assumes for Llama. The other families say where they differ.
DEFAULTS: Mapping[str, Any] = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
}


@dataclass(frozen=True, slots=True)
class Family:
    describe: Callable[[Config], Architecture]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # For what a config leaves out.
    tensor_names: Mapping[str, str] = field(default_factory=dict)  # Where they are not Llama's.
    norm_offset: float = 0.0  # Added to a stored norm, to make it a plain multiplier.


def plain_decoder(config: Config) -> Architecture:
    """Pre-norm attention and a gated MLP in each layer, with no biases and no sliding windows."""
    config.forbid("attn_logit_softcapping", "final_logit_softcapping", "num_local_experts")
    hidden_size = config.whole("hidden_size", most=_LARGEST_HIDDEN)
    heads = config.whole("num_attention_heads", most=_MOST_HEADS)
    kv_heads = config.whole("num_key_value_heads", heads)
    if heads % kv_heads or heads // kv_heads > _MOST_HEADS_IN_GROUP:
        config.refuse(
            "num_key_value_heads",
            f"and must split the {heads} heads into equal groups of {_MOST_HEADS_IN_GROUP} at most",
        )
    head_size = config.whole("head_dim", hidden_size // heads, least=2, most=_LARGEST_HEAD)
    rotary = rotary_settings(config)
    context_tokens = max(config.whole("max_position_embeddings"), extended_context(rotary))
    layer = Layer(describe_rotary(rotary, head_size))
    return Architecture(
        family=config.text("model_type"),
        vocabulary_size=config.whole("vocab_size", most=_LARGEST_VOCABULARY),
        context_tokens=min(context_tokens, _LONGEST_CONTEXT),
        hidden_size=hidden_size,
        mlp_size=config.whole("intermediate_size", most=_LARGEST_MLP),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        layers=(layer,) * config.whole("num_hidden_layers", most=_MOST_LAYERS),
        norm_epsilon=config.positive("rms_norm_eps"),
        attention_scale=head_size**-0.5,
        activation=config.choice("hidden_act", _ACTIVATIONS),
    )


def with_windows(
    decoder: Architecture, config: Config, slides: Callable[[int], bool] = lambda _: True
) -> Architecture:
    """Sets `sliding_window` on the layers in `layer_types`, or else where slides(index)."""
    window = config.whole("sliding_window", 0, least=0) or None
    sliding = _sliding_layers(config, len(decoder.layers), slides)
    layers = (
        replace(layer, window=window) if slid else layer
        for layer, slid in zip(decoder.layers, sliding, strict=True)
    )
    return replace(decoder, layers=tuple(layers))


def attention_biases(config: Config) -> frozenset[str]:
    matrices = ("query", "key", "value", "attention_output")
    return frozenset(matrices if config.flag("attention_bias") else ())


def _sliding_layers(config: Config, layers: int, slides: Callable[[int], bool]) -> Sequence[bool]:
    if "layer_types" not in config:
        return [slides(index) for index in range(layers)]
    kinds = config.items("layer_types", str)
    if len(kinds) != layers or not set(kinds) <= {"sliding_attention", "full_attention"}:
        config.refuse(
            "layer_types", f"and must be sliding_attention or full_attention {layers} times"
        )
    return [kind == "sliding_attention" for kind in kinds]
