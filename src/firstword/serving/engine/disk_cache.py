"""Lets prefixes outlive eviction and restarts."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import takewhile
from time import perf_counter

from firstword.serving.backends import Backend
from firstword.serving.engine.page_files import PageFiles
from firstword.serving.scheduling.cache import PageTable, PrefixCache
from firstword.serving.scheduling.prefix_tree import Node
from firstword.serving.scheduling.task import Task

_PAGES_AT_ONCE = 128  # Nobody can preempt them while they load.
_BUSY_PAUSE_S = 0.02  # Between two writes, while the engine needs the cores.
_MOST_UNWRITTEN_PROMPTS = 256


@dataclass(frozen=True, slots=True)
class _PageLoad:
    table: PageTable  # Of its own, so that the pages stay reserved if their task ends meanwhile.
    pages: int
    loaded: Future[tuple[int, float]]  # How many of them were sound, and the seconds it took.


class DiskCache:
    """One thread reads and another writes. The methods are for the engine's, between steps."""

    def __init__(
        self, files: PageFiles, backend: Backend, cache: PrefixCache, wake: Callable[[], None]
    ) -> None:
        """`wake` is called when `restore` has pages to take in."""
        self.engine_idle = threading.Event()
        self._files, self._backend, self._cache, self._wake = files, backend, cache, wake
        self._wanted: deque[tuple[Task, list[str]]] = deque()
        self._load: _PageLoad | None = None  # For the first of those.
        self._reader = ThreadPoolExecutor(1, "disk-cache-reader")
        self._writer = ThreadPoolExecutor(1, "disk-cache-writer")
        self._unwritten: deque[Future[None]] = deque()
        self._failing = False

    def look_for(self, task: Task) -> None:
        """Queues a task whose next page is on disk. It is blocked only while its own pages load."""
        keys = self._keys(task, task.reusable)
        if self._stored(keys, task.page_table):
            self._wanted.append((task, keys))

    def restore(self) -> None:
        """Takes in the pages that have loaded, and starts on the next."""
        while self._wanted and (not self._load or self._load.loaded.done()):
            task, keys = self._wanted[0]
            sound = self._take_in(task, self._load) if self._load else True
            self._load = self._start_load(task, keys) if sound and not task.ended else None
            task.restoring = self._load is not None
            if not self._load:
                self._wanted.popleft()

    def keep(self, task: Task) -> None:
        """Has the full pages of a task that has ended written, unless the disk is far behind."""
        while self._unwritten and self._unwritten[0].done():
            self._unwritten.popleft()
        if len(self._unwritten) >= _MOST_UNWRITTEN_PROMPTS:
            return
        table = self._cached_prefix(task, len(task.tokens))
        keys, nodes = self._keys(task, table.length), table.nodes[: self._files.capacity_pages]
        self._cache.release(table)
        self._unwritten.append(self._writer.submit(self._write, keys[: len(nodes)], nodes))

    def close(self) -> None:
        self.engine_idle.set()
        self._reader.shutdown()
        self._writer.shutdown()

    def _keys(self, task: Task, length: int) -> list[str]:
        partition = task.page_table.partition
        return self._files.keys(partition, task.tokens[:length], self._cache.page_tokens)

    def _stored(self, keys: Sequence[str], table: PageTable) -> list[str]:
        """The keys of the pages that follow the table's, as far as the disk has them."""
        first = table.length // self._cache.page_tokens
        return list(takewhile(self._files.__contains__, keys[first : first + _PAGES_AT_ONCE]))

    def _cached_prefix(self, task: Task, limit: int) -> PageTable:
        table = PageTable(task.page_table.partition, counts_as_reuse=False)
        self._cache.match_prefix(table, task.tokens, limit)
        return table

    def _start_load(self, task: Task, keys: Sequence[str]) -> _PageLoad | None:
        cache, table = self._cache, self._cached_prefix(task, task.reusable)
        cache.match_prefix(task.page_table, task.tokens, task.reusable)
        stored = self._stored(keys, table)
        cache.reserve(table, table.length + len(stored) * cache.page_tokens)
        if not (pages := table.pages[len(table.nodes) :]):
            cache.release(table)
            return None
        loaded = self._reader.submit(self._read, stored, pages)
        loaded.add_done_callback(lambda _: self._wake())
        return _PageLoad(table, len(pages), loaded)

    def _take_in(self, task: Task, load: _PageLoad) -> bool:
        """Returns whether all the pages were sound."""
        cache, (pages, elapsed_s) = self._cache, load.loaded.result()
        cache.publish(load.table, task.tokens, load.table.length + pages * cache.page_tokens)
        cache.release(load.table)
        task.prefill_s += elapsed_s
        return pages == load.pages

    def _read(self, keys: Sequence[str], pages: Sequence[int]) -> tuple[int, float]:
        began_s, count = perf_counter(), 0
        for key, page in zip(keys, pages, strict=False):
            if (content := self._files.read(key)) is None:
                break
            self._backend.import_page(page, content)
            count += 1
        return count, perf_counter() - began_s

    def _write(self, keys: Sequence[str], nodes: Sequence[Node]) -> None:
        self._touch(keys)
        sound = True
        try:
            for key, node in zip(keys, nodes, strict=True):
                if key in self._files and (sound or self._files.read(key)):
                    continue
                sound = False  # Nothing has read the files past a gap, so they are unproven.
                self.engine_idle.wait(_BUSY_PAUSE_S)
                page = self._backend.export_page(node.page)
                # A node leaves the tree before its page is reused: still there, the copy is good.
                if node.parent is None:
                    break
                self._files.write(key, page)
                self._failing = False
        except OSError as error:
            if not self._failing:
                logging.getLogger(__name__).warning("Cannot write to the disk cache: %s.", error)
            self._failing = True
        self._touch(keys)

    def _touch(self, keys: Sequence[str]) -> None:
        """A page is no use without those before it, so they must be the last to be evicted."""
        for key in reversed(keys):
            self._files.touch(key)
