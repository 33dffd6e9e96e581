"""The kernels in Triton. `kernels.py` says what each one does.

Every argument that Triton specializes on is fixed by the model, so none compiles after warm-up.
Offsets that can pass 2^31, those of rows and of pages, are 64-bit.
"""

from firstword.serving.backends.torch.triton.attention import attend, tilings
from firstword.serving.backends.torch.triton.gating import gate
from firstword.serving.backends.torch.triton.norm import add_and_norm
from firstword.serving.backends.torch.triton.racing import race
from firstword.serving.backends.torch.triton.rotary import rotate_and_store
from firstword.serving.backends.torch.triton.rounding import round_to_fp8
from firstword.serving.backends.torch.triton.toolchain import start_toolchain

__all__ = [
    "add_and_norm",
    "attend",
    "gate",
    "race",
    "rotate_and_store",
    "round_to_fp8",
    "start_toolchain",
    "tilings",
]
