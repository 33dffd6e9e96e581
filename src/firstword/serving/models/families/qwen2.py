"""Qwen2 and Qwen2.5: biases on queries, keys and values, and perhaps windows in upper layers."""

from firstword.serving.models.architecture import Architecture
from firstword.serving.models.blocks import Attention
from firstword.serving.models.config import Config
from firstword.serving.models.families import parts
from firstword.serving.models.families.family import Family


def describe(config: Config) -> Architecture:
    attention = parts.attention(config, frozenset({"query", "key", "value"}))
    return parts.decoder(config, with_upper_windows(attention, config), parts.mlp(config))


def with_upper_windows(attention: Attention, config: Config) -> list[Attention]:
    config.forbid("dual_chunk_attention_config")
    if not config.flag("use_sliding_window"):
        return [attention for _ in parts.layer_indices(config)]
    first = config.whole("max_window_layers", least=0)
    return parts.with_windows(attention, config, lambda index: index >= first)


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
