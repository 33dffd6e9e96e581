"""One task's view of the cache."""

from dataclasses import dataclass, field

from firstword.serving.scheduling.prefix_tree import Node, Partition, WindowPage
from firstword.serving.scheduling.step import NO_PAGE, Paused


@dataclass(eq=False, slots=True)
class PageTable:
    """The pages that hold one task's first `length` tokens, and those reserved for more."""

    partition: Partition
    counts_as_reuse: bool = True  # Whether its cache hits protect the pages from eviction.
    prompt_length: int = 0
    runs: bool = True  # If no step will use it, it neither needs nor reserves window pages.
    length: int = 0
    nodes: list[Node] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)  # Those of the nodes, then the empty ones.
    window_start: int = 0
    window: list[WindowPage] = field(default_factory=list)  # One for each of pages[window_start:].
    # Its next tokens, partly computed. Their pages hold that work, so it takes no cached ones.
    paused: Paused | None = None

    def window_pages(self) -> list[int]:
        return [NO_PAGE] * self.window_start + [page.number for page in self.window]
