"""How far each precision's next-token distributions are from float32 transformers'.

    python benchmarks/quality.py MODEL --text wikitext2_test.txt --questions questions.jsonl \\
        --precision q8 --gguf model-q8_0.gguf

Prints mean KL divergence. Each --gguf file is run by llama.cpp, through llama-cpp-python.
"""

import argparse
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM

from firstword.serving.assembly import pack
from firstword.serving.backends.cpu.backend import CpuBackend
from firstword.serving.models.loading import load_checkpoint
from firstword.serving.scheduling.sampling import Sampling
from firstword.serving.scheduling.step import Draw, Segment, Step
from firstword.serving.text.chat import ChatTemplate, Conversation
from firstword.serving.text.vocabulary import Vocabulary
from firstword.settings import Precision

Logits = NDArray[np.float32]
Reader = Callable[[Sequence[int]], Logits]

TEXT_TOKENS, CHAT_TOKENS, CHUNK_TOKENS, THREADS = 1024, 2560, 120, 2


def long_chat(text: str, questions: Path) -> Conversation:
    """A document as the system prompt, then turns of every category."""
    turns = [json.loads(line)["turns"] for line in questions.read_text().splitlines()][::4]
    messages = [{"role": "system", "content": text[20_000:22_500]}]
    for first, second in turns:
        messages += [{"role": "user", "content": first}, {"role": "assistant", "content": second}]
    return Conversation(messages)


def our_reader(backend: CpuBackend, vocabulary_size: int) -> Reader:
    def read(tokens: Sequence[int]) -> Logits:
        logits = np.empty((len(tokens), vocabulary_size), np.float32)
        for start in range(0, len(tokens), CHUNK_TOKENS):
            chunk = tokens[start : start + CHUNK_TOKENS]
            draws = [Draw(Sampling(), 0, given=0)] * len(chunk)
            step = Step([Segment(0, start, chunk, range(backend.pages), draws)])
            backend.run(step, logits[start : start + len(chunk)])
        return logits

    return read


def llama_cpp_reader(path: Path) -> Reader:
    from llama_cpp import Llama

    model = Llama(str(path), n_ctx=CHAT_TOKENS, logits_all=True, n_threads=THREADS, verbose=False)

    def read(tokens: Sequence[int]) -> Logits:
        model.reset()
        model.eval(tokens)
        return np.array(model.scores[: len(tokens)])

    return read


def mean_kl(reference: torch.Tensor, logits: Logits) -> float:
    theirs = torch.from_numpy(logits).log_softmax(-1)
    return float((reference.exp() * (reference - theirs)).sum(-1).mean())


def main(
    model: str, text: Path, questions: Path | None, precision: list[Precision], gguf: list[Path]
) -> None:
    checkpoint = load_checkpoint(model)
    architecture, vocabulary = checkpoint.architecture, Vocabulary(checkpoint.tokenizer)
    template = ChatTemplate(checkpoint.chat_template, checkpoint.named_tokens, vocabulary)
    prose = text.read_text()
    prompts = {"text": vocabulary.encode(prose[:20_000])[:TEXT_TOKENS]}
    if questions:
        chat = template.render(long_chat(prose, questions))
        prompts["chat"] = vocabulary.encode(chat)[:CHAT_TOKENS]
    with torch.inference_mode():
        oracle = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        references = {
            name: oracle(torch.tensor([tokens])).logits[0].log_softmax(-1)
            for name, tokens in prompts.items()
        }

    def report(name: str, size_bytes: int, read: Reader) -> None:
        figures = {
            kind: round(mean_kl(references[kind], read(p)), 5) for kind, p in prompts.items()
        }
        print(json.dumps({"weights": name, "MB": round(size_bytes / 1e6), **figures}), flush=True)

    for name in precision:
        packed = pack(checkpoint, vocabulary, template, name, THREADS)
        backend = CpuBackend(architecture, packed, name, CHAT_TOKENS // 16, THREADS)
        report(name, packed.size_bytes, our_reader(backend, architecture.vocabulary_size))
    for path in gguf:
        report(path.name, path.stat().st_size, llama_cpp_reader(path))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--questions", type=Path)
    parser.add_argument("--precision", action="append", default=[])
    parser.add_argument("--gguf", type=Path, action="append", default=[])
    main(**vars(parser.parse_args()))
