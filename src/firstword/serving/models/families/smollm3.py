"""SmolLM3: Llama with no RoPE in every fourth layer."""

from dataclasses import replace

from firstword.serving.models.architecture import Architecture
from firstword.serving.models.blocks import NO_ROTARY
from firstword.serving.models.config import Config
from firstword.serving.models.families import parts
from firstword.serving.models.families.family import Family


def describe(config: Config) -> Architecture:
    indices, period = parts.layer_indices(config), config.whole("no_rope_layer_interval")
    # Despite its name, this list has a 1 where a layer has RoPE.
    rotates = config.items("no_rope_layers", int, [(index + 1) % period for index in indices])
    if len(rotates) < len(indices):
        config.refuse("no_rope_layers", f"and there are {len(indices)} layers")
    attention = parts.attention(config, parts.attention_biases(config))
    slides = config.flag("use_sliding_window")
    mixers = parts.with_windows(attention, config, lambda index: slides and not rotates[index])
    return parts.decoder(
        config,
        [mixers[i] if rotates[i] else replace(mixers[i], rotary=NO_ROTARY) for i in indices],
        parts.mlp(config, config.flag("mlp_bias")),
    )


FAMILY = Family(
    describe,
    defaults={
        "vocab_size": 128_256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "rope_theta": 2_000_000.0,
        "no_rope_layer_interval": 4,
        "tie_word_embeddings": True,
    },
)
