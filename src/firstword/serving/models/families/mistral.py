"""Mistral: Llama with a sliding window, which its later versions switch off."""

from firstword.serving.models.architecture import Architecture
from firstword.serving.models.config import Config
from firstword.serving.models.families.family import Family, plain_decoder, with_windows


def describe(config: Config) -> Architecture:
    return with_windows(plain_decoder(config), config)


FAMILY = Family(
    describe,
    defaults={
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    },
)
