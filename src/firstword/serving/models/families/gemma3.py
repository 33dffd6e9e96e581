"""Gemma 3's text model: six norms a layer, and sliding layers with a RoPE of their own."""

from dataclasses import replace

from firstword.serving.models.architecture import Architecture
from firstword.serving.models.config import Config
from firstword.serving.models.families import parts
from firstword.serving.models.families.family import Family, Storage


def describe(config: Config) -> Architecture:
    config.forbid("use_bidirectional_attention")
    rotaries = config.section("rope_parameters")
    full = config.but(
        rope_parameters=rotaries.section("full_attention").values,
        hidden_act=config.text("hidden_activation"),
    )
    local = config.but(
        rope_parameters=rotaries.section("sliding_attention").values,
        rope_theta=config.positive("rope_local_base_freq"),
        rope_scaling=None,
    )
    attention = replace(
        parts.attention(full, parts.attention_biases(config)),
        scale=config.positive("query_pre_attn_scalar") ** -0.5,
        query_key_norms=True,
        output_norm=True,
    )
    period, rotary = config.whole("sliding_window_pattern"), parts.attention(local).rotary
    mixers = [
        replace(mixer, rotary=rotary) if mixer.window else mixer
        for mixer in parts.with_windows(attention, config, lambda index: (index + 1) % period > 0)
    ]
    decoder = parts.decoder(full, mixers, replace(parts.mlp(full), output_norm=True))
    return replace(decoder, embedding_scale=decoder.hidden_size**0.5)


NAMES = {
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}

FAMILY = Family(
    describe,
    defaults={
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "hidden_activation": "gelu_pytorch_tanh",
        "rope_theta": 1_000_000.0,
        "rope_local_base_freq": 10_000.0,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "tie_word_embeddings": True,
    },
    storage=lambda _: Storage(names=NAMES, norm_offset=1.0),
)
