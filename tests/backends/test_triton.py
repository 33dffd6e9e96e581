"""As much as can be known of Triton's kernels without a card."""

import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from benchmarks.gpu import LLAMA_8B, SeededWeights, describe
from firstword.serving.backends.torch.batch import Batch
from firstword.serving.backends.torch.passes import PassLimits
from firstword.serving.backends.torch.pool import KvPool
from firstword.serving.backends.torch.transformer import Transformer
from firstword.serving.backends.torch.weights import DTYPES, Loader
from tests.backends.toys import TOY

triton = pytest.importorskip("triton")
kernels = pytest.importorskip("firstword.serving.backends.torch.triton")

META = torch.device("meta")  # Its tensors have no content, so reading one on the host fails.
SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}  # For one program.


class AheadOfTime:
    """Stands in for Triton's driver. A launch then compiles just what it would on such a card."""

    def __init__(self, capability, monkeypatch):
        self.capability, self.compiled = capability, {}
        launch = triton.JITFunction.run

        def compile_only(function, *arguments, warmup, **options):
            kernel = launch(function, *arguments, warmup=True, **options)
            self.compiled[kernel.hash] = kernel

        card = SimpleNamespace(multi_processor_count=132)
        monkeypatch.setattr(triton.JITFunction, "run", compile_only)
        monkeypatch.setattr(triton.runtime.driver, "_active", self, raising=False)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)

    def get_current_device(self):
        return f"sm_{self.capability}"  # Triton keeps its compiled kernels by device.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return triton.backends.compiler.GPUTarget("cuda", self.capability, 32)

    def named(self, name):
        return [kernel for kernel in self.compiled.values() if kernel.name == name]


@pytest.fixture(scope="module", autouse=True)
def interpreter(pytestconfig):
    """Triton decides on import whether it interprets, so that goes on in another process."""
    with subprocess.Popen(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--confcutdir=tests/gpu",
            "tests/gpu/test_kernels.py",
        ],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"FIRSTWORD_TEST_DEVICE": "cpu", "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield process
        process.kill()


@pytest.fixture
def card(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
    return lambda capability: AheadOfTime(capability, monkeypatch)


def run_passes(model, precision, tiling, sizes):
    """The forward pass, as a graph would capture it."""
    loader = Loader(model, SeededWeights(model), precision, META)
    loader._batches = lambda name: ()
    pool = KvPool(model, 30_000, DTYPES[precision], META)
    transformer = Transformer(model, loader.load(), pool, kernels)
    for size in sizes:
        batch = Batch(size, tiling, PassLimits(tokens=4096, segments=64, context_tokens=8192), META)
        logits = transformer.logits(transformer.forward(batch))
        kernels.gumbel_max(
            logits, logits.new_empty(size), logits.new_empty(size, dtype=torch.int64)
        )


@pytest.mark.parametrize(
    ("capability", "precision", "rows", "instruction"),
    [(80, "bf16", 16, "mma.sync"), (90, "fp8", 128, "wgmma")],
)
def test_each_kernel_compiles_once_for_every_size_of_pass(
    card, capability, precision, rows, instruction
):
    compiler, whole = card(capability), describe(LLAMA_8B)
    layers = [replace(whole.layers[0], window=window) for window in (None, 1, 37)]
    model = replace(whole, layers=layers)
    tiling = next(t for t in kernels.tilings(model, torch.bfloat16, META) if 4 * t.tokens == rows)
    run_passes(model, precision, tiling, sizes=[1, 2, 37, 4096])

    names = ["_add_and_norm", "_attend", "_gate", "_gumbel_max", "_merge", "_rope_and_store"]
    names += ["_quantize_fp8"] * 2 * (precision == "fp8")  # For two widths.
    assert sorted(kernel.name for kernel in compiler.compiled.values()) == sorted(names)
    assert all(kernel.asm["cubin"] for kernel in compiler.compiled.values())
    (attention,) = compiler.named("_attend")
    assert instruction in attention.asm["ptx"]
    assert "cp.async" in attention.asm["ptx"], "keys are fetched ahead, through the page table"
    assert attention.metadata.shared <= SHARED_BYTES[capability]


def test_the_last_tiling_fits_the_widest_heads_into_the_smallest_card(card):
    compiler = card(86)
    model = replace(TOY, heads=8, kv_heads=4, head_size=256)
    run_passes(model, "f32", kernels.tilings(model, torch.float32, META)[-1], sizes=[8])
    assert compiler.named("_attend")[0].metadata.shared <= SHARED_BYTES[86]


def test_in_the_interpreter_each_kernel_matches_its_reference(interpreter):
    output, _ = interpreter.communicate()
    assert interpreter.returncode == 0, output
    assert "20 passed" in output, "only those that need bf16 may be skipped"
