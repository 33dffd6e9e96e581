"""Qwen2 and Qwen2.5: biases on queries, keys and values, and perhaps windows in upper layers."""

from dataclasses import replace

from firstword.serving.models.architecture import Architecture
from firstword.serving.models.config import Config
from firstword.serving.models.families.family import Family, plain_decoder, with_windows


def describe(config: Config) -> Architecture:
    config.forbid("dual_chunk_attention_config")
    decoder = plain_decoder(config)
    if config.flag("use_sliding_window"):
        first = config.whole("max_window_layers", least=0)
        decoder = with_windows(decoder, config, lambda index: index >= first)
    return replace(decoder, biased=frozenset({"query", "key", "value"}))


FAMILY = Family(
    describe,
    defaults={
        "vocab_size": 151_936,
        "intermediate_size": 22_016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32_768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
)
