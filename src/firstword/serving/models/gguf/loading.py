"""Reads a checkpoint from a GGUF file."""

from pathlib import Path

from tokenizers import Tokenizer

from firstword.serving.models.checkpoint import Checkpoint, GenerationDefaults
from firstword.serving.models.config import Config
from firstword.serving.models.families import identify
from firstword.serving.models.gguf.reader import Contents, read_contents
from firstword.serving.models.gguf.settings import as_config, storage_of
from firstword.serving.models.gguf.splits import split_names
from firstword.serving.models.gguf.tokenizer import build_tokenizer
from firstword.serving.models.gguf.weights import GgufFiles
from firstword.serving.models.start_token import bos_text_of
from firstword.serving.models.templates import one_template

_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}

# Most files name one end token where their model has several. The rest are known by their text.
_END_TEXTS = frozenset(
    {"</s>", "<eos>", "<end_of_turn>", "<|end|>", "<|im_end|>", "<|endoftext|>"}
    | {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<turn|>", "<|tool_response>"}
)


def read_gguf(path: Path, name: str, max_context: int | None) -> Checkpoint:
    paths = tuple(path.with_name(part) for part in split_names(path.name))
    return as_checkpoint(read_contents(paths), paths, name, max_context)


def as_checkpoint(
    contents: Contents, paths: tuple[Path, ...], name: str, max_context: int | None
) -> Checkpoint:
    metadata = contents.metadata
    family, config = identify(as_config(contents), max_context)
    architecture = family.describe(config)
    tokenizer = build_tokenizer(metadata)
    named_tokens = {
        role: tokenizer.id_to_token(token) or ""
        for role, key in _ROLES.items()
        for token in architecture.known_tokens([_token(metadata, key)])
    }
    templates = {
        "default": metadata.text("tokenizer.chat_template", ""),
        "tool_use": metadata.text("tokenizer.chat_template.tool_use", ""),
    }
    return Checkpoint(
        name=name,
        architecture=architecture,
        weights=GgufFiles(paths, contents, architecture, storage_of(contents, config)),
        tokenizer=tokenizer,
        chat_template=one_template(templates, bos_text_of(tokenizer)),
        named_tokens=named_tokens,
        end_tokens=architecture.known_tokens(_end_tokens(metadata, tokenizer)),
        defaults=_defaults(metadata),
    )


def _token(metadata: Config, role: str) -> int:
    return metadata.whole(f"tokenizer.ggml.{role}_token_id", -1, least=-1, most=2**32)


def _end_tokens(metadata: Config, tokenizer: Tokenizer) -> list[int]:
    known = [
        token
        for token, marker in tokenizer.get_added_tokens_decoder().items()
        # To Gemma, </s> is HTML.
        if marker.content in _END_TEXTS and (marker.special or marker.content != "</s>")
    ]
    named = [_token(metadata, role) for role in ("eos", "eot", "eom")]
    return known + named


def _defaults(metadata: Config) -> GenerationDefaults:
    return GenerationDefaults(
        temperature=metadata.number("general.sampling.temp", 1),
        top_p=metadata.number("general.sampling.top_p", 1, most=1),
        top_k=max(0, metadata.whole("general.sampling.top_k", 0, least=-1)),
        min_p=metadata.number("general.sampling.min_p", 0, most=1),
        repetition_penalty=metadata.positive("general.sampling.penalty_repeat", 1),
    )
