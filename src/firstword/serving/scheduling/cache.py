"""Which page holds which tokens. The bytes are the backend's; this deals only in page numbers."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from firstword.serving.scheduling.prefix_tree import Node, Partition
from firstword.serving.scheduling.step import PageCopy


@dataclass(eq=False, slots=True)
class PageTable:
    """One task's hold on the pages of its first `length` tokens, and on room for more."""

    partition: Partition
    counts_as_reuse: bool = True
    length: int = 0
    nodes: list[Node] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)  # Those of the nodes, then the empty ones.


class PrefixCache:
    """Pages that were reused are evicted last, while they fill no more than `protected_share`.

    A burst of one-off prompts then churns through the rest.
    """

    def __init__(self, pages: int, page_tokens: int, protected_share: float = 0.75) -> None:
        self.protected_share = protected_share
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

    def follow(self, lease: PageTable, tokens: Sequence[int], limit: int) -> None:
        """Extends the lease over the cached full pages of `tokens[:limit]`. Allocates nothing."""
        size, parent = self.page_tokens, self._last_full(lease)
        for start in range(lease.length - lease.length % size, limit - size + 1, size):
            node = parent.child_starting_with(tuple(tokens[start : start + size]), lease.partition)
            if node is None:
                return
            if len(lease.pages) * size > start:
                self._trim_to_full_pages(lease)
            self._hold(lease, node)
            node.reused |= lease.counts_as_reuse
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

    def borrow(self, lease: PageTable, tokens: Sequence[int], limit: int) -> None:
        """After `follow`, extends it to the token, by taking over or copying one more page."""
        start = lease.length - lease.length % self.page_tokens
        parent = self._last_full(lease)
        wanted = tuple(tokens[start : min(limit, start + self.page_tokens)])
        source, shared = parent.closest_child(wanted, lease.partition)
        if start + shared <= lease.length:
            return
        self._trim_to_full_pages(lease)
        if shared == len(source.tokens) and not source.holders:
            self._hold(lease, source)
        elif self.available_pages:
            # Should this evict the source itself, its bytes are still there to be copied.
            copy = Node(self._allocate(), wanted[:shared], lease.partition)
            self._copies.append(PageCopy(source.page, copy.page))
            parent.attach(copy)
            self._hold(lease, copy)

    def take_copies(self) -> list[PageCopy]:
        copies, self._copies = self._copies, []
        return copies

    def missing_pages(self, lease: PageTable, length: int) -> int:
        return -(-length // self.page_tokens) - len(lease.pages)

    def reserve(self, lease: PageTable, length: int) -> int:
        """Finds pages for the first `length` tokens, or for as many as it can. Says how many."""
        for _ in range(min(self.missing_pages(lease, length), self.available_pages)):
            lease.pages.append(self._allocate())
        return min(length, len(lease.pages) * self.page_tokens)

    def publish(self, lease: PageTable, tokens: Sequence[int], length: int) -> None:
        """Records that the lease's pages now hold `tokens[:length]`, for anybody to reuse."""
        size = self.page_tokens
        while lease.length < length:
            index, parent = lease.length // size, self._last_full(lease)
            content = tuple(tokens[index * size : min(length, (index + 1) * size)])
            if index < len(lease.nodes):
                lease.nodes.pop().detach()
            twin = parent.child_starting_with(content, lease.partition)
            if twin is not None and len(content) == size:
                self._free.append(lease.pages[index])
                node = twin
            else:
                node = Node(lease.pages[index], content, lease.partition)
                parent.attach(node)
            self._hold(lease, node)

    def release(self, lease: PageTable) -> None:
        """Leaves its tokens cached. Leaves go before their parents, so they are evicted first."""
        self._trim_to_full_pages(lease)
        for node in reversed(lease.nodes):
            self._let_go(node)
        lease.length, lease.nodes, lease.pages = 0, [], []

    def _last_full(self, lease: PageTable) -> Node:
        full = lease.length // self.page_tokens
        return lease.nodes[full - 1] if full else self.root

    def _idle(self, node: Node) -> OrderedDict[Node, None]:
        return self._protected if node.reused else self._probation

    def _hold(self, lease: PageTable, node: Node) -> None:
        if not node.holders:
            self._idle(node).pop(node, None)
        node.holders += 1
        index = len(lease.nodes)
        lease.nodes.append(node)
        lease.pages[index : index + 1] = [node.page]
        lease.length = index * self.page_tokens + len(node.tokens)

    def _let_go(self, node: Node) -> None:
        node.holders -= 1
        if not node.holders:
            self._idle(node)[node] = None

    def _trim_to_full_pages(self, lease: PageTable) -> None:
        self._free += reversed(lease.pages[len(lease.nodes) :])
        if lease.length % self.page_tokens:
            parent, tail = self._last_full(lease), lease.nodes.pop()
            lease.length -= len(tail.tokens)
            tail.detach()
            if parent.child_starting_with(tail.tokens, lease.partition) is None:
                parent.attach(tail)
                self._let_go(tail)
            else:  # A sibling holds all that it does.
                self._free.append(tail.page)
        del lease.pages[len(lease.nodes) :]

    def _allocate(self) -> int:
        if self._free:
            return self._free.pop()
        crowded = len(self._protected) > self.protected_share * self.pages
        oldest = next(iter(self._protected if crowded or not self._probation else self._probation))
        victim = oldest.any_leaf()
        del self._idle(victim)[victim]
        victim.detach()
        return victim.page
