"""The engine's thread: plan a step, run it, hand out its tokens."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter

from firstword.errors import EngineStopped
from firstword.serving.backends import Backend
from firstword.serving.engine.disk_cache import DiskCache
from firstword.serving.engine.job import Delta
from firstword.serving.engine.output import OutputProcessor
from firstword.serving.engine.prefetch import Guesses
from firstword.serving.engine.rules import Rules
from firstword.serving.engine.speculation.drafter import Drafter
from firstword.serving.engine.speculation.speculator import Speculator
from firstword.serving.scheduling.request import Request
from firstword.serving.scheduling.scheduler import Progress, Scheduler
from firstword.serving.scheduling.step import Step
from firstword.serving.scheduling.task import Finish, Task


class Loop:
    """Its public methods are for any thread. Its own holds the lock, except while models run."""

    def __init__(
        self,
        scheduler: Scheduler,
        backend: Backend,
        disk: DiskCache | None = None,
        drafters: Sequence[Drafter] = (),
        speculates: bool = True,
    ) -> None:
        self.scheduler = scheduler
        self.stopped: EngineStopped | None = None
        self.backend, self._disk = backend, disk
        self._speculator = Speculator(scheduler, drafters)
        self._speculates = speculates
        self._guesses = Guesses(scheduler)
        self._lock = threading.Condition()
        self._replies: dict[int, OutputProcessor] = {}
        self._ending: list[tuple[Task, Finish | None]] = []
        self._reading_ahead: dict[tuple[str, str], Task] = {}
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(
        self, request: Request, reply: OutputProcessor, cache_key: str | None = None
    ) -> Task:
        with self._lock:
            if self.stopped:
                raise self.stopped
            task = self.scheduler.add(request, perf_counter())
            self._replies[task.id] = reply
            if cache_key is not None:
                self._replace_read_ahead((request.partition, cache_key), task)
            if self._disk:
                self._disk.look_for(task)
            if not task.background:
                self.backend.set_interrupt(True)
            self._lock.notify()
            return task

    def submit_guess(self, request: Request, reply: OutputProcessor) -> None:
        """A read-ahead that nobody asked for. It waits for a lull, and may be dropped."""
        with self._lock:
            self._guesses.add(request, reply)
            self._lock.notify()

    def cancel(self, task: Task) -> None:
        """The step in progress is finished and kept, so a retry resumes from there."""
        with self._lock:
            if task.id in self._replies:
                self._ending.append((task, None))
                self._lock.notify()

    def wake(self) -> None:
        """For whoever makes a constraint ready."""
        with self._lock:
            self._lock.notify()

    def follow(self, rules: Rules) -> None:
        """From the next step on. Requests under way go on undisturbed."""
        with self._lock:
            self.scheduler.policy, self.scheduler.limits = rules.policy, rules.limits
            self.scheduler.cache.protected_share = rules.protected_share
            self._speculates = rules.speculates

    def close(self) -> None:
        with self._lock:
            self.stopped = self.stopped or EngineStopped("The engine has been closed.")
            self._lock.notify()
        self._thread.join()
        if self._disk:
            self._disk.close()

    def _run(self) -> None:
        with self._lock:
            try:
                while not self.stopped:
                    self._advance()
            except Exception as error:
                logging.getLogger(__name__).exception("The engine failed.")
                self.stopped = EngineStopped(f"The engine has failed: {error!r}.")
            for reply in self._replies.values():
                reply.listener(self.stopped)
            self._replies.clear()

    def _advance(self) -> None:
        self._end_cancelled()
        if guess := self._guesses.take():
            request, reply = guess
            self._replies[self.scheduler.add(request, perf_counter()).id] = reply
        if self._disk:
            self._disk.restore(self.scheduler)
        step = self.scheduler.plan(perf_counter())
        if step is None:
            self._rest()
            return
        self.backend.set_interrupt(False)
        step = self._with_drafts(step)
        with self._unlocked():
            result = self.backend.run(step)
        if result is not None:
            now_s = perf_counter()
            for progress in self.scheduler.apply(step, result, now_s):
                self._speculator.learn(progress)
                self._publish(progress, now_s)

    def _with_drafts(self, step: Step) -> Step:
        if not (self._speculates and self._speculator.make_room(step)):
            return step
        with self._unlocked():
            drafts = self._speculator.draft(step)
        return self.scheduler.speculate(step, drafts, perf_counter())

    @contextmanager
    def _unlocked(self) -> Iterator[None]:
        self._lock.release()
        try:
            yield
        finally:
            self._lock.acquire()

    def _rest(self) -> None:
        if self._disk:
            self._disk.engine_idle.set()
        self._lock.wait()
        if self._disk:
            self._disk.engine_idle.clear()

    def _publish(self, progress: Progress, now_s: float) -> None:
        if progress.samples or progress.scores or progress.finish:
            self._deliver(progress.task, self._replies[progress.task.id].advance(progress, now_s))

    def _end_cancelled(self) -> None:
        while self._ending:
            task, finish = self._ending.pop()
            if reply := self._replies.get(task.id):
                self._deliver(task, Delta(summary=reply.summarize(task, finish, perf_counter())))

    def _deliver(self, task: Task, delta: Delta) -> None:
        reply = self._replies[task.id]
        if delta.summary:
            del self._replies[task.id]
            self.scheduler.remove(task)
            self._speculator.forget(task)
        reply.listener(delta)
        if delta.summary and self._disk:
            self._disk.keep(task, self.scheduler.cache)

    def _replace_read_ahead(self, key: tuple[str, str], task: Task) -> None:
        if older := self._reading_ahead.pop(key, None):
            self._ending.append((older, Finish.LENGTH))
        if task.background:
            live = {k: t for k, t in self._reading_ahead.items() if t.id in self._replies}
            self._reading_ahead = live | {key: task}
