"""Triton builds a little C module to reach the driver, and a slim image may lack the means."""

# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator"

import os
from subprocess import CalledProcessError

import triton

from firstword.errors import FirstwordError


def start_toolchain() -> None:
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Left unset, Triton 3.9 warns.
    try:
        triton.runtime.driver.active.get_current_target()
    except (AssertionError, CalledProcessError, OSError, RuntimeError) as error:
        detail = " ".join(str(error).split())[:120]
        raise FirstwordError(
            f"Triton cannot start ({detail}). It needs a C compiler, Python's headers and libcuda."
        ) from None
