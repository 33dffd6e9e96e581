"""Ministral 3: Mistral with YaRN, and queries that grow with their position."""

from dataclasses import replace

from firstword.serving.models.architecture import Architecture
from firstword.serving.models.blocks import QueryScaling
from firstword.serving.models.config import Config
from firstword.serving.models.families import mistral, parts
from firstword.serving.models.families.family import Family
from firstword.serving.models.rotary import ORIGINAL_CONTEXT, rotary_settings


def describe(config: Config) -> Architecture:
    attention, rotary = parts.attention(config), rotary_settings(config)
    if strength := rotary.number("llama_4_scaling_beta", 0, most=100):
        scaling = QueryScaling(strength, rotary.whole(ORIGINAL_CONTEXT))
        attention = replace(attention, query_scaling=scaling)
    return parts.decoder(config, parts.with_windows(attention, config), parts.mlp(config))


FAMILY = Family(
    describe,
    defaults={
        **mistral.FAMILY.defaults,
        "vocab_size": 131_072,
        "num_hidden_layers": 34,
        "head_dim": 128,
        "max_position_embeddings": 262_144,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1_000_000.0,
            "factor": 16.0,
            ORIGINAL_CONTEXT: 16_384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    },
)
