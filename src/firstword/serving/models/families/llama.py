"""Llama 2 and 3.x, and the many models in their shape, such as SmolLM2."""

from dataclasses import replace

from firstword.serving.models.architecture import Architecture
from firstword.serving.models.config import Config
from firstword.serving.models.families.family import (
    ATTENTION_MATRICES,
    Family,
    biased_if,
    plain_decoder,
)


def describe(config: Config) -> Architecture:
    attention = biased_if(config, "attention_bias", ATTENTION_MATRICES)
    mlp = biased_if(config, "mlp_bias", frozenset({"gate", "up", "down"}))
    return replace(plain_decoder(config), biased=attention | mlp)


FAMILY = Family(describe)
