"""gpt-oss: attention sinks, a short window in every other layer, and clamped experts."""

from dataclasses import replace

from firstword.serving.models.architecture import Architecture
from firstword.serving.models.blocks import Activation, Router
from firstword.serving.models.config import Config
from firstword.serving.models.families import parts
from firstword.serving.models.families.family import Family, Storage
from firstword.serving.models.rotary import ORIGINAL_CONTEXT


def describe(config: Config) -> Architecture:
    attention = replace(parts.attention(config, parts.attention_biases(config)), sinks=True)
    count = config.first_of("num_experts", "num_local_experts")
    experts = replace(
        parts.experts(config, count, "intermediate_size"),
        router=Router(biased=True),
        activation=Activation(
            linear=config.positive("swiglu_alpha", 1.702),
            limit=config.positive("swiglu_limit", 7),
            up_offset=1.0,
        ),
        biased=True,
    )
    mixers = parts.with_windows(attention, config, lambda index: index % 2 == 0)
    return parts.decoder(config, mixers, experts)


FAMILY = Family(
    describe,
    defaults={
        "vocab_size": 201_088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_bias": True,
        "sliding_window": 128,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            ORIGINAL_CONTEXT: 4096,
        },
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
    },
    storage=lambda _: Storage(
        names={"router": "mlp.router"}, interleaved_experts=True, transposed_experts=True
    ),
)
