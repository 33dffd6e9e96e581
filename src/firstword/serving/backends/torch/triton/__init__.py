"""The kernels in Triton. `kernels.py` says what each one does.

Every argument that Triton specializes on is fixed by the model, so none compiles after warm-up.
Offsets that can pass 2^31, those of rows and of pages, are 64-bit.
"""

from firstword.serving.backends.torch.triton.attention import attend, tilings
from firstword.serving.backends.torch.triton.gating import gate
from firstword.serving.backends.torch.triton.gumbel import gumbel_max
from firstword.serving.backends.torch.triton.norm import add_and_norm
from firstword.serving.backends.torch.triton.quantize import quantize_fp8
from firstword.serving.backends.torch.triton.rope import rope_and_store
from firstword.serving.backends.torch.triton.toolchain import start_toolchain

__all__ = [
    "add_and_norm",
    "attend",
    "gate",
    "gumbel_max",
    "quantize_fp8",
    "rope_and_store",
    "start_toolchain",
    "tilings",
]
