"""`make test-gpu`: the kernels on FIRSTWORD_TEST_DEVICE, which is a card, or cpu to interpret them.

Nothing here may import the native core, or a package that transformers does not bring along.
"""

import os

import pytest

DEVICE = os.environ.get("FIRSTWORD_TEST_DEVICE")
if DEVICE is None:
    collect_ignore_glob = ["*"]
elif DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import.


@pytest.fixture(scope="session")
def choose():
    """Gives the choice for a precision, and skips a test where the device lacks that."""
    from firstword.errors import FirstwordError
    from firstword.serving.backends import choice
    from firstword.settings import Settings

    def on_device(precision):
        if DEVICE != "cpu":
            return choice.choose(Settings(backend="torch", device=DEVICE, precision=precision))
        if precision in ("bf16", "fp8"):
            raise FirstwordError("Triton's interpreter has no arithmetic in bf16.")
        return choice.OnTorch("cpu", precision, triton=True)

    def or_skip(precision):
        try:
            return on_device(precision)
        except FirstwordError as error:
            pytest.skip(str(error))

    try:
        if not on_device("f32").triton:
            raise FirstwordError(f"Triton does not run on {DEVICE}.")
    except FirstwordError as error:
        pytest.exit(str(error), returncode=1)
    return or_skip


@pytest.fixture(scope="session")
def device(choose):
    import torch

    from firstword.serving.backends.torch.devices import working_on

    with working_on(chosen := torch.device(choose("f32").device)):
        yield chosen
