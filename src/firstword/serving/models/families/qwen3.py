"""Qwen3: Qwen2 with a norm on each query and key head, in place of the biases."""

from dataclasses import replace

from firstword.serving.models.architecture import Architecture
from firstword.serving.models.blocks import Attention
from firstword.serving.models.config import Config
from firstword.serving.models.families import parts, qwen2
from firstword.serving.models.families.family import Family


def describe(config: Config) -> Architecture:
    mixers = qwen2.with_upper_windows(attention(config), config)
    return parts.decoder(config, mixers, parts.mlp(config))


def attention(config: Config) -> Attention:
    return replace(parts.attention(config, parts.attention_biases(config)), query_key_norms=True)


FAMILY = Family(describe, defaults={**qwen2.FAMILY.defaults, "head_dim": 128})
