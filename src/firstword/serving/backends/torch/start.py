"""Loads models onto a device, gives them the rest of its memory, and warms them up."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict

import torch

from firstword.serving.backends import Started
from firstword.serving.backends.choice import OnTorch
from firstword.serving.backends.torch import reference
from firstword.serving.backends.torch.backend import TorchBackend
from firstword.serving.backends.torch.buckets import Buckets
from firstword.serving.backends.torch.devices import describe, working_on
from firstword.serving.backends.torch.graphs import CudaGraphs, eager
from firstword.serving.backends.torch.kernels import Kernels
from firstword.serving.backends.torch.passes import PassLimits
from firstword.serving.backends.torch.pool import KvPool
from firstword.serving.backends.torch.sizing import Sizing
from firstword.serving.backends.torch.tiling import PAGE_TOKENS
from firstword.serving.backends.torch.transformer import Transformer
from firstword.serving.backends.torch.warmup import warm_up
from firstword.serving.backends.torch.weights import DTYPES, Loader, ModelWeights
from firstword.serving.models.checkpoint import Checkpoint
from firstword.settings import Settings

ARITHMETIC_VERSION = 1  # Raise it with any change to what a step writes to a page.


def start_on_torch(
    checkpoints: Sequence[Checkpoint], choice: OnTorch, settings: Settings
) -> Started:
    device = torch.device(choice.device)
    if settings.threads:
        torch.set_num_threads(settings.threads)
    sizing = Sizing([c.architecture for c in checkpoints], choice.precision, device, settings)
    with working_on(device):
        kernels = _kernels(choice)
        sizing.check_before_loading()
        loaded = [_load(checkpoint, choice) for checkpoint in checkpoints]
        pages = sizing.pages_after_loading()
        limits = PassLimits(
            tokens=settings.step_tokens,
            segments=settings.max_num_seqs,
            context_tokens=min(sizing.wanted_tokens, pages * PAGE_TOKENS),
        )
        backends = []
        for checkpoint, weights in zip(checkpoints, loaded, strict=True):
            model = checkpoint.architecture
            pool = KvPool(model, pages, DTYPES[choice.precision], device)
            transformer = Transformer(model, weights, pool, kernels)
            backends.append(_assemble(transformer, limits, choice, checkpoint))
    if device.type != "cpu":  # Last, as each capture empties PyTorch's memory cache.
        for backend, checkpoint in zip(backends, checkpoints, strict=True):
            warm_up(backend, checkpoint.architecture.vocabulary_size)
    return Started(backends, limits.context_tokens, list(_notes(choice)))


def _kernels(choice: OnTorch) -> Kernels:
    if not choice.triton:
        return reference
    from firstword.serving.backends.torch import triton

    if choice.device != "cpu":
        triton.start_toolchain()
    return triton


def _load(checkpoint: Checkpoint, choice: OnTorch) -> ModelWeights:
    with checkpoint.weights.open() as source:
        device = torch.device(choice.device)
        return Loader(checkpoint.architecture, source, choice.precision, device).load()


def _assemble(
    transformer: Transformer, limits: PassLimits, choice: OnTorch, checkpoint: Checkpoint
) -> TorchBackend:
    model, device = transformer.model, transformer.device
    tilings = transformer.kernels.tilings(model, transformer.dtype, device)
    graphed = choice.triton and device.type == "cuda"  # Reference kernels cannot be captured.
    buckets = Buckets(transformer, limits, tilings, CudaGraphs if graphed else lambda: eager)
    kind = "Triton" if choice.triton else "PyTorch"
    description = f"{choice.precision}, {kind} kernels on {describe(device)}"
    fingerprint = _fingerprint(checkpoint, choice)
    return TorchBackend(transformer, buckets, limits, description, fingerprint)


def _fingerprint(checkpoint: Checkpoint, choice: OnTorch) -> str:
    paths = [path.resolve() for path in checkpoint.weights.paths]
    files = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    state = [choice.precision, files, asdict(checkpoint.architecture)]
    return f"torch {ARITHMETIC_VERSION} {json.dumps(state, default=sorted)}"


def _notes(choice: OnTorch) -> Iterator[str]:
    yield "The torch backend is unmeasured on a GPU: so far it has been tested only without one."
    if choice.device == "cpu":
        yield "It is running on the CPU, where --backend cpu is much faster."
    elif choice.device != "mps" and not choice.triton:
        yield "This card is too old for Triton, so slower kernels stand in, without CUDA graphs."
