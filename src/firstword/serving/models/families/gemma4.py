"""Gemma 4's text model: wide heads in full layers, shared KV, per-layer embeddings, experts."""

from dataclasses import replace

from firstword.serving.models.architecture import Architecture
from firstword.serving.models.blocks import Attention, FeedForward, LayerInput, OutputScale, Router
from firstword.serving.models.config import Config
from firstword.serving.models.families import gemma3, parts
from firstword.serving.models.families.family import Family, Storage
from firstword.serving.models.families.parts import FULL, SLIDING

_PER_LAYER = {"head_dim", "num_key_value_heads", "intermediate_size"}
_LARGEST_LAYER_INPUT = 1 << 12


def describe(config: Config) -> Architecture:
    if config.text("use_bidirectional_attention", "vision") != "vision":
        config.refuse("use_bidirectional_attention", "and that is not a text generator")
    config = config.but(hidden_act=config.text("hidden_activation"))
    indices = parts.layer_indices(config)
    usual = [SLIDING if (index + 1) % 6 else FULL for index in indices]
    kinds = [*parts.layer_kinds(config, "layer_types", (SLIDING, FULL), usual)[:-1], FULL]
    layers = _layer_configs(config, kinds)
    mixers = [_attention(layer, kind) for layer, kind in zip(layers, kinds, strict=True)]

    storing = len(kinds) - config.whole("num_kv_shared_layers", 0, least=0, most=len(kinds) - 1)
    last_of_kind = {kinds[index]: index for index in range(storing)}
    for index in indices[storing:]:
        source = last_of_kind.get(kinds[index])
        if source is None or mixers[source].kv != mixers[index].kv:
            config.refuse("num_kv_shared_layers", f"and layer {index} has none like it to share")
        mixers[index] = replace(mixers[index], kv_layer=source)
        if config.flag("use_double_wide_mlp"):
            size = layers[index].whole("intermediate_size")
            layers[index] = layers[index].but(intermediate_size=2 * size)

    plain = config.but(final_logit_softcapping=None, per_layer_config=None)
    decoder = parts.decoder(plain, mixers, map(_feed_forward, layers))
    extras, cap = _extras(config), "final_logit_softcapping"
    return replace(
        decoder,
        layers=tuple(replace(layer, extras=extras) for layer in decoder.layers),
        embedding_scale=decoder.hidden_size**0.5,
        logit_cap=config.positive(cap) if cap in config else None,
    )


def _layer_configs(config: Config, kinds: list[str]) -> list[Config]:
    """Newer configs list what differs by layer. Older ones have keys for the full layers."""
    if "per_layer_config" not in config:
        full = config.but(head_dim=config.whole("global_head_dim", 512))
        if config.flag("attention_k_eq_v") and "num_global_key_value_heads" in config:
            full = full.but(num_key_value_heads=config.whole("num_global_key_value_heads"))
        return [full if kind == FULL else config for kind in kinds]
    layers, listed = [config] * len(kinds), config.section("per_layer_config")
    numbers = {str(index): index for index in range(len(kinds))}
    for key in listed.values:
        own, index = listed.section(key), numbers.get(key.lstrip("0") or "0")
        if index is None or own.values.keys() - _PER_LAYER:
            listed.refuse(key, f"and a layer may only set {', '.join(sorted(_PER_LAYER))}")
        layers[index] = config.but(**own.values)
    return layers


def _attention(config: Config, kind: str) -> Attention:
    rotary = config.section("rope_parameters").section(kind)
    if rotary.text("rope_type") == "default":
        rotary = rotary.but(partial_rotary_factor=1)
    own = config.but(rope_parameters=rotary.values, rope_scaling=None)
    return replace(
        parts.attention(own, parts.attention_biases(config)),
        scale=1.0,
        window=config.whole("sliding_window") if kind == SLIDING else None,
        query_key_norms=True,
        value_norm=True,
        output_norm=True,
    )


def _feed_forward(config: Config) -> FeedForward:
    mlp = replace(parts.mlp(config), output_norm=True)
    if not config.flag("enable_moe_block"):
        return mlp
    size = config.first_of("expert_intermediate_size", "moe_intermediate_size")
    return replace(
        parts.experts(config, "num_experts", size, "top_k_experts"),
        router=Router(expert_scales=True),
        shared_size=mlp.size,
        branch_norms=True,
        output_norm=True,
    )


def _extras(config: Config) -> tuple[LayerInput | OutputScale, ...]:
    size = config.whole("hidden_size_per_layer_input", 0, least=0, most=_LARGEST_LAYER_INPUT)
    if size and config.whole("vocab_size_per_layer_input") != config.whole("vocab_size"):
        config.refuse("vocab_size_per_layer_input", "and must be the same as vocab_size")
    layer_input = LayerInput(size=size, activation=parts.activation(config))
    return (layer_input, OutputScale()) if size else (OutputScale(),)


_NAMES = {
    **gemma3.NAMES,
    "input_gate": "per_layer_input_gate",
    "input_output": "per_layer_projection",
    "input_output_norm": "post_per_layer_input_norm",
    "output_scale": "layer_scalar",
    "router": "router.proj",
    "router_norm": "router.scale",
    "expert_scales": "router.per_expert_scale",
    "experts_norm": "pre_feedforward_layernorm_2",
    "experts_output_norm": "post_feedforward_layernorm_2",
    "shared_output_norm": "post_feedforward_layernorm_1",
    "expert_gate": "experts.gate_up_proj | experts.*.gate_proj",
    "expert_up": "experts.gate_up_proj | experts.*.up_proj",
    "expert_down": "experts.down_proj | experts.*.down_proj",
    **{f"shared_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}

FAMILY = Family(
    describe,
    defaults={
        **gemma3.FAMILY.defaults,
        "vocab_size": 262_144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "vocab_size_per_layer_input": 262_144,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25},
        },
    },
    storage=lambda config: Storage(names=_NAMES, keys_as_values=config.flag("attention_k_eq_v")),
)
UNIFIED_FAMILY = replace(  # Gemma 4 12B.
    FAMILY,
    defaults={
        **FAMILY.defaults,
        "max_position_embeddings": 262_144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    },
)
