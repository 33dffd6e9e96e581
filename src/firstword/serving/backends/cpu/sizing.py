"""Shares this machine's memory between the weights and the KV cache."""

from collections.abc import Sequence

from firstword import machine
from firstword.errors import FirstwordError
from firstword.serving.backends.context import wanted_context
from firstword.serving.backends.cpu._native import PAGE_TOKENS
from firstword.serving.backends.cpu.description import PageLayout
from firstword.serving.backends.cpu.layout import packed_size_bytes
from firstword.serving.models.architecture import Architecture
from firstword.settings import USUAL_CACHE_BYTES, KvPrecision, Precision, Settings
from firstword.units import format_size

_PROCESS_BYTES = 250 * 10**6  # Python, the tokenizer and a step's working memory.


def size_cache(
    models: Sequence[tuple[Architecture, Precision]],
    kv_precisions: Sequence[KvPrecision],
    settings: Settings,
) -> tuple[int, int]:
    """How many pages there are, and the longest context. Any second model is the draft model."""
    each_page_bytes = sum(
        PageLayout.of(model, kv, window_pool=False).page_bytes
        for (model, _), kv in zip(models, kv_precisions, strict=True)
    )
    wanted_tokens, least_bytes = wanted_context(
        models[0][0], settings, PAGE_TOKENS, each_page_bytes
    )
    model_bytes = _PROCESS_BYTES + sum(packed_size_bytes(*model, tied=False) for model in models)
    available_bytes = machine.available_memory_bytes()
    roomy_bytes = max(USUAL_CACHE_BYTES, -(-wanted_tokens // PAGE_TOKENS) * each_page_bytes)
    cache_bytes = settings.cache_bytes or max(
        least_bytes, min(roomy_bytes, (available_bytes - model_bytes) // 2)
    )
    if model_bytes + cache_bytes > available_bytes:
        raise FirstwordError(
            f"Too little memory: the model needs {format_size(model_bytes)} and the cache "
            f"{format_size(cache_bytes)}, but {format_size(available_bytes)} is available. "
            "Lower --cache-memory or --precision, or choose a smaller model."
        )
    pages = cache_bytes // each_page_bytes
    return pages, min(wanted_tokens, pages * PAGE_TOKENS)
