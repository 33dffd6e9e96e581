"""Llama 2 and 3.x, and the many models in their shape, such as SmolLM2."""

from firstword.serving.models.architecture import Architecture
from firstword.serving.models.config import Config
from firstword.serving.models.families import parts
from firstword.serving.models.families.family import Family


def describe(config: Config) -> Architecture:
    config.forbid("num_local_experts")
    attention = parts.attention(config, parts.attention_biases(config))
    return parts.decoder(config, attention, parts.mlp(config, config.flag("mlp_bias")))


FAMILY = Family(describe)
