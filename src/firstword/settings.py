"""Everything that can be chosen about a running model."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CPU_STEP_TOKENS, CUDA_STEP_TOKENS = 512, 4096  # The most in one step, unless that is set.
USUAL_CACHE_BYTES = 4 * 10**9

BackendName = Literal["auto", "cpu", "torch"]
Precision = Literal["q8", "q4", "f32"]  # Of our own kernels.
TorchPrecision = Literal["bf16", "f16", "fp8", "f32"]
AnyPrecision = Literal[Precision, TorchPrecision]
Speculate = Literal["auto", "off"]
PolicyName = Literal["deadline", "fcfs", "hrrn"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None leaves a choice to the machine and the model."""

    model: str = DEFAULT_MODEL
    backend: BackendName = "auto"
    device: str | None = None
    precision: AnyPrecision | None = None
    threads: int | None = None
    tile_tokens: int | None = None
    max_context: int | None = None
    cache_bytes: int | None = None
    protected_share: float = 0.75
    max_num_seqs: int = 64
    max_num_batched_tokens: int | None = None
    policy: PolicyName = "deadline"
    step_s: float | None = None
    streaming_share: float = 0.65
    short_first: float = 4.0
    ttft_s: float = 0.8
    tpot_s: float = 0.1
    max_wait_s: float = 60.0
    speculate: Speculate = "auto"
    draft_model: str | None = None
    cache_dir: Path | None = None
    cache_dir_bytes: int = 8 * 10**9

    @property
    def step_tokens(self) -> int:
        return self.max_num_batched_tokens or CPU_STEP_TOKENS

    def with_step_tokens(self, usual: int) -> Self:
        return replace(self, max_num_batched_tokens=self.max_num_batched_tokens or usual)


LIVE_FIELDS = (
    "policy",
    "step_s",
    "streaming_share",
    "short_first",
    "max_num_seqs",
    "max_num_batched_tokens",
    "max_wait_s",
    "protected_share",
    "speculate",
)
