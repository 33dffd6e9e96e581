"""Llama 2 and 3.x, and the many models in their shape, such as SmolLM2."""

from dataclasses import replace

from firstword.serving.models.architecture import Architecture
from firstword.serving.models.config import Config
from firstword.serving.models.families.family import Family, attention_biases, plain_decoder


def describe(config: Config) -> Architecture:
    mlp = {"gate", "up", "down"} if config.flag("mlp_bias") else set()
    return replace(plain_decoder(config), biased=attention_biases(config) | mlp)


FAMILY = Family(describe)
