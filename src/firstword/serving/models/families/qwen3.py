"""Qwen3: Qwen2 with a norm on each query and key head, in place of the biases."""

from dataclasses import replace

from firstword.serving.models.architecture import Architecture
from firstword.serving.models.config import Config
from firstword.serving.models.families import qwen2
from firstword.serving.models.families.family import ATTENTION_MATRICES, Family, biased_if


def describe(config: Config) -> Architecture:
    biased = biased_if(config, "attention_bias", ATTENTION_MATRICES)
    return replace(qwen2.describe(config), biased=biased, query_key_norms=True)


FAMILY = Family(describe, defaults={**qwen2.FAMILY.defaults, "head_dim": 128})
