"""Which page holds which tokens. The bytes are the backend's; this deals only in page numbers."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from firstword.serving.scheduling.prefix_tree import Node, Partition
from firstword.serving.scheduling.step import PageCopy, Paused
from firstword.settings import Settings


@dataclass(eq=False, slots=True)
class PageTable:
    """The pages that hold one task's first `length` tokens, and those reserved for more."""

    partition: Partition
    counts_as_reuse: bool = True  # Whether its cache hits protect the pages from eviction.
    length: int = 0
    nodes: list[Node] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)  # Those of the nodes, then the empty ones.
    # Its next tokens, partly computed. Their pages hold that work, so it takes no cached ones.
    paused: Paused | None = None


class PrefixCache:
    """Pages that were reused are evicted last, while they fill no more than `protected_share`.

    A burst of one-off prompts then churns through the rest.
    """

    def __init__(self, pages: int, page_tokens: int) -> None:
        self.protected_share = Settings.protected_share
        self.pages = pages
        self.page_tokens = page_tokens
        self.root = Node(page=-1)
        self._free = list(reversed(range(pages)))  # Low pages first: the rest stay untouched.
        # Cached pages that nobody holds, the least recently used first.
        self._probation: OrderedDict[Node, None] = OrderedDict()
        self._protected: OrderedDict[Node, None] = OrderedDict()
        self._copies: list[PageCopy] = []

    @property
    def free_pages(self) -> int:
        return len(self._free)

    @property
    def available_pages(self) -> int:
        """Free, or cached and held by nobody."""
        return len(self._free) + len(self._probation) + len(self._protected)

    def match_prefix(self, table: PageTable, tokens: Sequence[int], limit: int) -> None:
        """Extends the table over the cached full pages of `tokens[:limit]`. Allocates nothing."""
        if table.paused:
            return
        size, parent = self.page_tokens, self._last_full(table)
        for start in range(table.length - table.length % size, limit - size + 1, size):
            node = parent.child_starting_with(tuple(tokens[start : start + size]), table.partition)
            if node is None:
                return
            if len(table.pages) * size > start:
                self._trim_to_full_pages(table)
            self._hold(table, node)
            node.reused |= table.counts_as_reuse
            parent = node

    def cached_length(self, tokens: Sequence[int], partition: Partition) -> int:
        """How many of the tokens are in full pages. Looking neither holds nor refreshes them."""
        size, node = self.page_tokens, self.root
        for start in range(0, len(tokens) - size + 1, size):
            child = node.child_starting_with(tuple(tokens[start : start + size]), partition)
            if child is None:
                return start
            node = child
        return len(tokens) - len(tokens) % size

    def copy_on_write(self, table: PageTable, tokens: Sequence[int], limit: int) -> None:
        """After `match_prefix`, extends the match into a partial page: it takes or copies that."""
        if table.paused:
            return
        start = table.length - table.length % self.page_tokens
        parent = self._last_full(table)
        wanted = tuple(tokens[start : min(limit, start + self.page_tokens)])
        source, shared = parent.closest_child(wanted, table.partition)
        if start + shared <= table.length:
            return
        self._trim_to_full_pages(table)
        if shared == len(source.tokens) and not source.holders:
            self._hold(table, source)
        elif self.available_pages:
            # Should this evict the source itself, its bytes are still there to be copied.
            copy = Node(self._allocate(), wanted[:shared], table.partition)
            self._copies.append(PageCopy(source.page, copy.page))
            parent.attach(copy)
            self._hold(table, copy)

    def take_copies(self) -> list[PageCopy]:
        copies, self._copies = self._copies, []
        return copies

    def missing_pages(self, table: PageTable, length: int) -> int:
        return -(-length // self.page_tokens) - len(table.pages)

    def reserve(self, table: PageTable, length: int) -> int:
        """Allocates pages for up to `length` tokens. Returns how many tokens now have one."""
        for _ in range(min(self.missing_pages(table, length), self.available_pages)):
            table.pages.append(self._allocate())
        return min(length, len(table.pages) * self.page_tokens)

    def publish(self, table: PageTable, tokens: Sequence[int], length: int) -> None:
        """Records that the table's pages now hold `tokens[:length]`, for anybody to reuse."""
        size = self.page_tokens
        while table.length < length:
            index, parent = table.length // size, self._last_full(table)
            content = tuple(tokens[index * size : min(length, (index + 1) * size)])
            if index < len(table.nodes):
                table.nodes.pop().detach()
            duplicate = parent.child_starting_with(content, table.partition)
            if duplicate is not None and len(content) == size:
                self._free.append(table.pages[index])
                node = duplicate
            else:
                node = Node(table.pages[index], content, table.partition)
                parent.attach(node)
            self._hold(table, node)
        if table.paused and length >= table.paused.end:
            table.paused = None

    def release(self, table: PageTable) -> None:
        """Leaves its tokens cached. Leaves go before their parents, so they are evicted first."""
        self._trim_to_full_pages(table)
        for node in reversed(table.nodes):
            self._let_go(node)
        table.length, table.nodes, table.pages, table.paused = 0, [], [], None

    def _last_full(self, table: PageTable) -> Node:
        full = table.length // self.page_tokens
        return table.nodes[full - 1] if full else self.root

    def _idle(self, node: Node) -> OrderedDict[Node, None]:
        return self._protected if node.reused else self._probation

    def _hold(self, table: PageTable, node: Node) -> None:
        if not node.holders:
            self._idle(node).pop(node, None)
        node.holders += 1
        index = len(table.nodes)
        table.nodes.append(node)
        table.pages[index : index + 1] = [node.page]
        table.length = index * self.page_tokens + len(node.tokens)

    def _let_go(self, node: Node) -> None:
        node.holders -= 1
        if not node.holders:
            self._idle(node)[node] = None

    def _trim_to_full_pages(self, table: PageTable) -> None:
        self._free += reversed(table.pages[len(table.nodes) :])
        if table.length % self.page_tokens:
            parent, tail = self._last_full(table), table.nodes.pop()
            table.length -= len(tail.tokens)
            tail.detach()
            if parent.child_starting_with(tail.tokens, table.partition) is None:
                parent.attach(tail)
                self._let_go(tail)
            else:  # A sibling holds all that it does.
                self._free.append(tail.page)
        del table.pages[len(table.nodes) :]

    def _allocate(self) -> int:
        if self._free:
            return self._free.pop()
        crowded = len(self._protected) > self.protected_share * self.pages
        oldest = next(iter(self._protected if crowded or not self._probation else self._probation))
        victim = oldest.any_leaf()
        del self._idle(victim)[victim]
        victim.detach()
        return victim.page
