"""Checks --max-context and --cache-memory, for every backend."""

from firstword.errors import FirstwordError
from firstword.serving.backends.pools import CacheNeeds
from firstword.serving.models.architecture import Architecture
from firstword.settings import Settings
from firstword.units import format_size

_LEAST_CONTEXT_TOKENS = 64


def wanted_context(model: Architecture, settings: Settings, needs: CacheNeeds) -> tuple[int, int]:
    """The longest context to aim for, in tokens, and the smallest acceptable cache, in bytes."""
    wanted_tokens = settings.max_context or model.context_tokens
    if wanted_tokens > model.context_tokens:
        raise FirstwordError(
            f"--max-context is {wanted_tokens}, and {settings.model} was made for at most "
            f"{model.context_tokens} tokens."
        )
    least_tokens = settings.max_context or min(wanted_tokens, _LEAST_CONTEXT_TOKENS)
    least_bytes = needs.least_bytes(least_tokens)
    if settings.cache_bytes is not None and settings.cache_bytes < least_bytes:
        raise FirstwordError(
            f"--cache-memory is {format_size(settings.cache_bytes)}, and a context of "
            f"{least_tokens} tokens needs {format_size(least_bytes)}. Raise it."
        )
    return wanted_tokens, settings.cache_bytes or least_bytes
