"""Chooses the instruction set whose kernels run."""

import logging
import os
from functools import cache

from firstword.errors import FirstwordError
from firstword.serving.backends.cpu import _native

VARIABLE = "FIRSTWORD_KERNELS"


def instruction_set() -> str:
    """The fastest that this CPU has, or the one that the environment names, if it checks out."""
    return _first_sound_one(os.environ.get(VARIABLE, "").strip().lower())


@cache
def _first_sound_one(highest: str) -> str:
    *names, plain = available = _native.instruction_sets()
    if highest and highest not in available:
        raise FirstwordError(f"{VARIABLE} is {highest!r}, and this CPU has {', '.join(available)}.")
    for name in names[available.index(highest) if highest else 0 :]:
        if _native.passes_self_check(name):
            return name
        logging.getLogger(__name__).warning(
            "The %s kernels give wrong results on this machine, so slower ones run.", name
        )
    return plain
