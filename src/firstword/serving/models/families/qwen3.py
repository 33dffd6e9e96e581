"""Qwen3: Qwen2 with a norm on each query and key head, in place of the biases."""

from dataclasses import replace

from firstword.serving.models.architecture import Architecture
from firstword.serving.models.config import Config
from firstword.serving.models.families import qwen2
from firstword.serving.models.families.family import Family, attention_biases


def describe(config: Config) -> Architecture:
    return replace(qwen2.describe(config), biased=attention_biases(config), query_key_norms=True)


FAMILY = Family(describe, defaults={**qwen2.FAMILY.defaults, "head_dim": 128})
