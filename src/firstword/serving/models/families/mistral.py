"""Mistral: Llama with a sliding window, which its later versions switch off."""

from firstword.serving.models.architecture import Architecture
from firstword.serving.models.config import Config
from firstword.serving.models.families import parts
from firstword.serving.models.families.family import Family


def describe(config: Config) -> Architecture:
    config.forbid("num_local_experts")
    mixers = parts.with_windows(parts.attention(config), config)
    return parts.decoder(config, mixers, parts.mlp(config))


FAMILY = Family(
    describe,
    defaults={
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    },
)
