"""How much KL divergence packing adds to a GGUF file's own weights.

    python benchmarks/gguf_quality.py model-q8_0.gguf model-q4_k_m.gguf --text wikitext2_test.txt

The reference is transformers, which reads the same file by itself and runs it in float32.
"""

import argparse
import json
from pathlib import Path

import torch
from quality import TEXT_TOKENS, THREADS, mean_kl, our_reader
from transformers import AutoModelForCausalLM

from firstword.serving.assembly import pack
from firstword.serving.backends.cpu._native import PAGE_TOKENS
from firstword.serving.backends.cpu.backend import CpuBackend
from firstword.serving.models.loading import load_checkpoint
from firstword.serving.text.chat import ChatTemplate
from firstword.serving.text.vocabulary import Vocabulary
from firstword.settings import Precision


def measure(path: Path, prose: str, precisions: list[Precision]) -> None:
    checkpoint = load_checkpoint(str(path))
    architecture, vocabulary = checkpoint.architecture, Vocabulary(checkpoint.tokenizer)
    source = checkpoint.chat_template
    template = ChatTemplate(source, checkpoint.named_tokens, vocabulary) if source else None
    tokens = vocabulary.encode(prose[:20_000], add_start=True)[:TEXT_TOKENS]
    oracle = AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32
    )
    with torch.inference_mode():
        reference = oracle(torch.tensor([tokens])).logits[0].log_softmax(-1)

    for precision in precisions:
        packed = pack(checkpoint, vocabulary, template, precision, THREADS)
        backend = CpuBackend(architecture, packed, precision, TEXT_TOKENS // PAGE_TOKENS, THREADS)
        logits = our_reader(backend, architecture.vocabulary_size)(tokens)
        row = {
            "file": path.name,
            "file MB": round(path.stat().st_size / 1e6),
            "precision": precision,
            "packed MB": round(packed.size_bytes / 1e6),
            "added KL": round(mean_kl(reference, logits), 5),
        }
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--precision", action="append", help="q8, unless any is given")
    options = parser.parse_args()
    for file in options.files:
        measure(file, options.text.read_text(), options.precision or ["q8"])
