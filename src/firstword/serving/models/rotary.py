"""RoPE's frequencies, and the scalings that extend a model's context."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from firstword.errors import FirstwordError
from firstword.serving.models.blocks import Rotary
from firstword.serving.models.config import Config

Frequencies = NDArray[np.float64]
Scaled = tuple[Frequencies, float]  # With the magnitude.

ORIGINAL_CONTEXT = "original_max_position_embeddings"


def rotary_settings(config: Config) -> Config:
    """Gathers what transformers 5 keeps in `rope_parameters`, and older configs in several keys."""
    own = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    shared = ("rope_theta", "partial_rotary_factor", "max_position_embeddings", "max_context")
    settings = own.over({name: config.values.get(name) for name in shared})
    context = config.whole("max_position_embeddings")
    return settings.but(
        rope_type=own.text("rope_type", own.text("type", "default")),
        **{ORIGINAL_CONTEXT: config.whole(ORIGINAL_CONTEXT, own.whole(ORIGINAL_CONTEXT, context))},
    )


def describe_rotary(settings: Config, head_size: int) -> Rotary:
    settings.forbid("mrope_section", "short_mscale", "long_mscale")
    share = settings.number("partial_rotary_factor", 1, most=1)
    rotated = head_size if settings.text("rope_type") == "proportional" else int(head_size * share)
    if rotated % 2 or not rotated:
        raise FirstwordError(f"{settings.source} leaves RoPE {rotated} dimensions to pair up.")
    if (base := settings.positive("rope_theta")) <= 1:
        settings.refuse("rope_theta", "and must be above 1")
    plain = base ** -(np.arange(0, rotated, 2) / rotated)
    frequencies, magnitude = settings.choice("rope_type", _SCALINGS)(plain, settings)
    return Rotary(tuple(frequencies.tolist()), magnitude)


def extended_context(settings: Config) -> int:
    """People turn YaRN on by adding it to a config, and leave the stated context as it was."""
    factor = settings.positive("factor", 1) if settings.text("rope_type") == "yarn" else 0
    return int(factor * settings.whole(ORIGINAL_CONTEXT))


def score_gain(settings: Config) -> float:
    """DeepSeek's YaRN also multiplies whole attention scores, with the part that has no RoPE."""
    strength = settings.number("mscale_all_dim", 0, most=100)
    if not strength or settings.text("rope_type") == "default":
        return 1.0
    return _mscale(_scaling_factor(settings), strength) ** 2


def _unscaled(plain: Frequencies, _: Config) -> Scaled:
    return plain, 1.0


def _linear(plain: Frequencies, settings: Config) -> Scaled:
    return plain / settings.positive("factor"), 1.0


def _proportional(plain: Frequencies, settings: Config) -> Scaled:
    """The whole head is paired up, and only the pairs with the highest frequencies turn."""
    turning = int(len(plain) * settings.number("partial_rotary_factor", 1))
    return plain * (np.arange(len(plain)) < turning) / settings.positive("factor", 1), 1.0


def _llama3(plain: Frequencies, settings: Config) -> Scaled:
    """Divides the low frequencies by `factor`, keeps the high ones, and interpolates between."""
    few, many = settings.positive("low_freq_factor"), settings.positive("high_freq_factor")
    rotations = plain * settings.whole(ORIGINAL_CONTEXT) / math.tau
    return _interpolated(plain, settings.positive("factor"), 1 - _ramp(rotations, few, many)), 1.0


def _yarn(plain: Frequencies, settings: Config) -> Scaled:
    """The same idea as Llama 3's, with a ramp over the pairs' indices, and a magnitude above 1."""
    original, base = settings.whole(ORIGINAL_CONTEXT), settings.positive("rope_theta")
    factor = _scaling_factor(settings)

    def pair_with(rotations: float) -> float:
        return len(plain) * math.log(original / (rotations * math.tau), base)

    first = pair_with(settings.positive("beta_fast", 32))
    last = pair_with(settings.positive("beta_slow", 1))
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    share = _ramp(np.arange(float(len(plain))), max(first, 0), min(last, 2 * len(plain) - 1))
    above, below = settings.number("mscale", 0), settings.number("mscale_all_dim", 0)
    usual = _mscale(factor, 1)
    if above and below:
        usual = _mscale(factor, above) / _mscale(factor, below)
    return _interpolated(plain, factor, share), settings.positive("attention_factor", usual)


def _longrope(plain: Frequencies, settings: Config) -> Scaled:
    """Cached keys are already rotated, so the longest context served picks the factors for all."""
    original = settings.whole(ORIGINAL_CONTEXT, least=2)
    served = settings.whole("max_context", settings.whole("max_position_embeddings"))
    factors = settings.positives("long_factor" if served > original else "short_factor", len(plain))
    usual = math.sqrt(1 + math.log(max(_scaling_factor(settings), 1), original))
    return plain / factors, settings.positive("attention_factor", usual)


def _mscale(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _scaling_factor(settings: Config) -> float:
    implied = settings.whole("max_position_embeddings") / settings.whole(ORIGINAL_CONTEXT)
    return settings.positive("factor", implied)


def _ramp(values: Frequencies, start: float, end: float) -> Frequencies:
    return np.clip((values - start) / ((end - start) or 1e-3), 0, 1)


def _interpolated(plain: Frequencies, factor: float, share: Frequencies) -> Frequencies:
    return plain * (1 - share + share / factor)


_SCALINGS: dict[str, Callable[[Frequencies, Config], Scaled]] = {
    "default": _unscaled,
    "dynamic": _unscaled,  # It acts only past the stated context, which no request reaches.
    "linear": _linear,
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
