"""Lets prefixes outlive eviction and restarts."""

import logging
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter

from firstword.serving.backends import Backend
from firstword.serving.engine.page_files import PageFiles
from firstword.serving.scheduling.cache import PageTable, PrefixCache
from firstword.serving.scheduling.prefix_tree import Node
from firstword.serving.scheduling.scheduler import Scheduler
from firstword.serving.scheduling.task import Task

_READING_SLICE_S = 0.03  # Between two steps, while streams have a pace to keep.
_LONE_READING_SLICE_S = 0.15
_BUSY_PAUSE_S = 0.02  # Between two writes, while the engine needs the cores.
_MOST_UNWRITTEN_PROMPTS = 256


class DiskCache:
    """Reads happen between steps. Writes happen on a thread of their own, mostly when idle."""

    def __init__(self, files: PageFiles, backend: Backend) -> None:
        self.engine_idle = threading.Event()
        self._files, self._backend = files, backend
        self._wanted: deque[tuple[Task, list[str]]] = deque()
        self._writer = ThreadPoolExecutor(1, "disk-cache")
        self._unwritten: deque[Future[None]] = deque()
        self._failing = False

    def look_for(self, task: Task) -> None:
        keys = self._keys(task, task.reusable)
        if any(key in self._files for key in keys[task.computed // self._backend.page_tokens :]):
            self._wanted.append((task, keys))

    def restore(self, scheduler: Scheduler) -> None:
        """Loads pages for the tasks that can use them, for one slice of time."""
        slice_s = _READING_SLICE_S if scheduler.streams else _LONE_READING_SLICE_S
        until_s = perf_counter() + slice_s
        while self._wanted and (began_s := perf_counter()) < until_s:
            task, keys = self._wanted[0]
            if task.id in scheduler.tasks and self._restore_page(task, keys, scheduler.cache):
                task.prefill_s += perf_counter() - began_s
            else:
                self._wanted.popleft()

    def keep(self, task: Task, cache: PrefixCache) -> None:
        """Has the full pages of a task that has ended written, unless the disk is far behind."""
        while self._unwritten and self._unwritten[0].done():
            self._unwritten.popleft()
        if len(self._unwritten) >= _MOST_UNWRITTEN_PROMPTS:
            return
        lease = PageTable(task.lease.partition, counts_as_reuse=False)
        cache.follow(lease, task.tokens, len(task.tokens))
        keys, nodes = self._keys(task, lease.length), lease.nodes[: self._files.capacity_pages]
        cache.release(lease)
        self._unwritten.append(self._writer.submit(self._write, keys[: len(nodes)], nodes))

    def close(self) -> None:
        self.engine_idle.set()
        self._writer.shutdown()

    def _keys(self, task: Task, length: int) -> list[str]:
        return self._files.keys(
            task.lease.partition, task.tokens[:length], self._backend.page_tokens
        )

    def _restore_page(self, task: Task, keys: Sequence[str], cache: PrefixCache) -> bool:
        cache.follow(task.lease, task.tokens, task.reusable)
        index = task.computed // cache.page_tokens
        end = (index + 1) * cache.page_tokens
        if index >= len(keys) or keys[index] not in self._files:
            return False
        if cache.reserve(task.lease, end) < end or (page := self._files.read(keys[index])) is None:
            return False
        self._backend.import_page(task.lease.pages[index], page)
        cache.publish(task.lease, task.tokens, end)
        return True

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
