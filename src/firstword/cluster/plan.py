"""What a fleet is made of, and how its replicas share a node's cores and memory."""

import fcntl
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import count, pairwise
from pathlib import Path
from typing import Self

from firstword.errors import FirstwordError
from firstword.serving.server.access import Access
from firstword.serving.text.chat import Conversation
from firstword.settings import USUAL_CACHE_BYTES, Settings
from firstword.units import format_size


@dataclass(frozen=True, slots=True)
class Size:
    least: int
    most: int
    initial: int

    @classmethod
    def of(cls, replicas: int | None, least: int | None, most: int | None) -> Self:
        """From the flags. Beside a bound, `replicas` is the number to start with."""
        flags = {"--min-replicas": least, "--replicas": replicas, "--max-replicas": most}
        given = [(flag, number) for flag, number in flags.items() if number]
        for (flag, number), (bound, limit) in pairwise(given):
            if number > limit:
                raise FirstwordError(f"{flag} is {number}, which is more than {bound}, {limit}.")
        least = least or (1 if most else replicas or 1)
        return cls(least, most or replicas or least, replicas or least)


@dataclass(frozen=True, slots=True, kw_only=True)
class FleetConfig:
    settings: Settings
    size: Size
    access: Access
    warm: Sequence[Conversation] = ()
    share_miss_hints: bool = False
    request_log: Path | None = None

    def __post_init__(self) -> None:
        if (self.settings.device or "").startswith("cuda:"):
            raise FirstwordError("Ray gives each replica a GPU of its own. Write --device cuda.")

    @property
    def gpus_each(self) -> int:
        return int(self.settings.device == "cuda")


def threads_each(node_cores: Sequence[int], replicas: int) -> int:
    """The most with which that many replicas fit, and one if they do not."""
    choices = range(1, max(node_cores, default=0) + 1)
    return max((t for t in choices if room_for(node_cores, t) >= replicas), default=1)


def room_for(node_cores: Sequence[int], threads: int) -> int:
    """How many replicas fit. One cannot span two nodes."""
    return sum(cores // threads for cores in node_cores)


def share_of_node(
    settings: Settings, replicas: int, available_bytes: int, held: ExitStack
) -> Settings:
    """For one of as many replicas as the node may come to run.

    A cache takes its memory only as it fills, so what is free says nothing of the others' needs.
    """
    cache_bytes = settings.cache_bytes or min(USUAL_CACHE_BYTES, available_bytes // 2 // replicas)
    return replace(
        settings,
        # A replica must not find, and take, a GPU that Ray has not given it.
        backend="cpu" if settings.backend == "auto" and not settings.device else settings.backend,
        device=settings.device or ("cpu" if settings.backend == "torch" else None),
        cache_bytes=settings.cache_bytes if settings.device == "cuda" else cache_bytes,
        cache_dir=settings.cache_dir and _claim_folder(settings.cache_dir, held),
        cache_dir_bytes=settings.cache_dir_bytes // replicas,
    )


def check_memory(settings: Settings, replicas: int, available_bytes: int) -> None:
    if settings.device == "cuda":  # Each cache is on a card, and its replica checks that.
        return
    if settings.cache_bytes and replicas * settings.cache_bytes > available_bytes:
        raise FirstwordError(
            f"Too little memory: {replicas} caches of {format_size(settings.cache_bytes)} do not "
            f"fit in the {format_size(available_bytes)} that is available. Lower --cache-memory."
        )


def _claim_folder(parent: Path, held: ExitStack) -> Path:
    """A disk cache has one owner. A replica that replaces another finds its folder unlocked."""
    try:
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        for number in count():
            lock = held.enter_context((parent / f"replica-{number}.lock").open("w"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                lock.close()
    except OSError as error:
        raise FirstwordError(f"Cannot keep a cache in {parent}: {error.strerror}.") from None
    return parent / f"replica-{number}"
