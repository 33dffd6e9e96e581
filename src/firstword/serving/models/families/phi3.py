"""Phi-3, Phi-3.5 and Phi-4-mini: fused projections, LongRoPE, and optionally partial RoPE."""

from firstword.serving.models.architecture import Architecture
from firstword.serving.models.config import Config
from firstword.serving.models.families import mistral
from firstword.serving.models.families.family import Family, Storage
from firstword.serving.models.rotary import ORIGINAL_CONTEXT, rotary_settings


def describe(config: Config) -> Architecture:
    rotary = rotary_settings(config)
    if rotary.text("rope_type") in ("su", "yarn"):  # What the first releases called LongRoPE.
        config = config.but(rope_scaling=rotary.but(rope_type="longrope").values)
    return mistral.describe(config)


_NAMES = {
    **dict.fromkeys(("query", "key", "value"), "self_attn.qkv_proj"),
    **dict.fromkeys(("gate", "up"), "mlp.gate_up_proj"),
}

FAMILY = Family(
    describe,
    defaults={
        "vocab_size": 32_064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        ORIGINAL_CONTEXT: 4096,
        "rms_norm_eps": 1e-5,
    },
    storage=lambda _: Storage(names=_NAMES),
)
