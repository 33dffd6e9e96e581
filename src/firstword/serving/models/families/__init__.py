"""One small module for each family of models, found by the `model_type` of its config."""

from firstword.serving.models.config import Config
from firstword.serving.models.families import gemma3, llama, mistral, phi3, qwen2, qwen3
from firstword.serving.models.families.family import DEFAULTS, Family

FAMILIES = {
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "phi3": phi3.FAMILY,
    "gemma3_text": gemma3.FAMILY,
    "gemma3": gemma3.FAMILY,  # With a vision tower, which is left unread.
}


def identify(config: Config, max_context: int | None) -> tuple[Family, Config]:
    """Returns the family, and the text model's config with the family's defaults filled in."""
    family = config.choice("model_type", FAMILIES)
    _refuse_other_architectures(config)
    _refuse_quantized(config)
    if "text_config" in config:
        config = config.section("text_config").over({"model_type": config.text("model_type")})
        _refuse_quantized(config)
    return family, config.over({**DEFAULTS, **family.defaults}).but(max_context=max_context)


def _refuse_other_architectures(config: Config) -> None:
    """A classifier, or a model with code of its own, may well have a `model_type` that we know."""
    heads = ("forcausallm", "forconditionalgeneration")
    known = {family + head for family in FAMILIES for head in heads}
    classes = config.items("architectures", str, [])
    if classes and not any(name.lower() in known for name in classes):
        config.refuse(
            "architectures",
            "which needs the model's own code, and Firstword never runs that"
            if "auto_map" in config
            else "which is not a text generator that Firstword knows",
        )


def _refuse_quantized(config: Config) -> None:
    way_out = "Use the model's bf16 or f16 weights, or a GGUF file"
    reason = f"and weights quantized that way are not supported. {way_out}"
    for name in ("quantization_config", "quantization", "compression_config"):
        if (settings := config.section(name)).values:
            if "quant_method" in settings:
                settings.refuse("quant_method", reason)
            config.refuse(name, reason)
