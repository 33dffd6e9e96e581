"""Splits the cache's bytes between the ordinary pages and those of the sliding layers."""

from dataclasses import dataclass
from typing import NamedTuple

from firstword.serving.scheduling.step import WindowPool
from firstword.serving.scheduling.window import SLACK_PAGES, window_reach

_LEAST_WINDOWS = 4  # Beside a step's pages. The longest context gives way before these do.
# Beyond what those two need, both pools should fill at once with conversations of this length, or
# of four windows, that each keep two windows: at the end of the prompt, and of the reply.
_USUAL_TOKENS = 4096
_LEAST_RATIO = 0.25  # Of window pages to ordinary ones. A short prompt takes as many of each.


class Pools(NamedTuple):
    pages: int
    window: WindowPool | None  # If None, each of `pages` holds the sliding layers too.
    context_tokens: int


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheNeeds:
    page_tokens: int
    full_page_bytes: int  # Of the layers that do not slide, and of all of a draft model's.
    window_page_bytes: int  # Of those that do. Zero if there are none.
    window_tokens: int  # The longest of their windows.
    step_tokens: int

    def least_bytes(self, context_tokens: int) -> int:
        """The smallest cache that `split` gives this context. One pool never needs less."""
        pages = self._pages(context_tokens)
        window_pages = min(pages, self._least_window_pages)
        return pages * self.full_page_bytes + window_pages * self.window_page_bytes

    def split(self, cache_bytes: int, wanted_tokens: int) -> Pools:
        """There is a window pool only if the ordinary pages are then more."""
        full_bytes, window_bytes = self.full_page_bytes, self.window_page_bytes
        pages, window = cache_bytes // (full_bytes + window_bytes), None
        slides = window_bytes and self.window_tokens < wanted_tokens
        if slides and pages >= self._least_window_pages:
            balanced = int(cache_bytes / (full_bytes + self._ratio(wanted_tokens) * window_bytes))
            more = max(balanced, self._pages(wanted_tokens))
            if full_bytes:
                left_bytes = cache_bytes - self._least_window_pages * window_bytes
                more = min(more, left_bytes // full_bytes)
            if more > pages:
                pages, window_pages = more, (cache_bytes - more * full_bytes) // window_bytes
                window = WindowPool(self.window_tokens, window_pages, window_bytes)
        return Pools(pages, window, min(wanted_tokens, pages * self.page_tokens))

    @property
    def _resume_point_pages(self) -> int:
        return window_reach(self.window_tokens, self.page_tokens) + 1 + SLACK_PAGES

    @property
    def _least_window_pages(self) -> int:
        return _LEAST_WINDOWS * self._resume_point_pages + self._pages(self.step_tokens)

    def _ratio(self, context_tokens: int) -> float:
        usual_tokens = min(context_tokens, max(_USUAL_TOKENS, 4 * self.window_tokens))
        return min(1.0, max(_LEAST_RATIO, 2 * self._resume_point_pages / self._pages(usual_tokens)))

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)
