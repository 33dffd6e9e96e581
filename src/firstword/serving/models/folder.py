"""Reads a Hugging Face checkpoint's folder. It runs no code from it, and opens no pickle."""

import codecs
import logging
from collections.abc import Iterator
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from firstword.errors import FirstwordError
from firstword.serving.models.checkpoint import Checkpoint, GenerationDefaults
from firstword.serving.models.config import Config
from firstword.serving.models.families import identify
from firstword.serving.models.safetensors_files import INDEX_FILE, SafetensorsFiles, fp8_block
from firstword.serving.models.start_token import bos_text_of, prepend_bos
from firstword.serving.models.templates import one_template
from firstword.textfile import read_text

_TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.json",
    *_TEMPLATE_FILES.values(),
    INDEX_FILE,
    "tokenizer.json",
)

# Options of generation_config.json that we do not apply, and the values that switch them off.
_UNAPPLIED = {
    "num_beams": 1,
    "typical_p": 1,
    "no_repeat_ngram_size": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "sequence_bias": [],
}


def check_supported(folder: Path) -> None:
    """Needs only config.json, so that a model can be refused before its weights are downloaded."""
    family, config = identify(Config.read(folder / "config.json"), max_context=None)
    family.describe(config)


def read_folder(
    folder: Path, shards: tuple[Path, ...], name: str, max_context: int | None
) -> Checkpoint:
    whole = Config.read(folder / "config.json")
    family, config = identify(whole, max_context)
    architecture = family.describe(config)
    generation = Config.read(folder / "generation_config.json", optional=True)
    special = Config.read(folder / "special_tokens_map.json", optional=True)
    text = Config.read(folder / "tokenizer_config.json", optional=True)
    named_tokens = _named_tokens(special) | _named_tokens(text)
    tokenizer = _read_tokenizer(folder / "tokenizer.json", text, named_tokens.get("bos_token", ""))
    if bos_text := bos_text_of(tokenizer):
        named_tokens["bos_token"] = bos_text

    ends = {token for source in (whole, config, generation) for token in _end_tokens(source)}
    ends.add(tokenizer.token_to_id(named_tokens.get("eos_token", "")))
    return Checkpoint(
        name=name,
        architecture=architecture,
        weights=SafetensorsFiles(
            paths=shards,
            architecture=architecture,
            storage=family.storage(config),
            fp8_block=fp8_block(config),
        ),
        tokenizer=tokenizer,
        chat_template=one_template(_templates(folder, text), bos_text),
        named_tokens=named_tokens,
        end_tokens=architecture.known_tokens(ends),
        defaults=_defaults(generation),
    )


def _named_tokens(text: Config) -> dict[str, str]:
    return {
        name: value if isinstance(value, str) else text.section(name).text("content")
        for name, value in text.values.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }


def _read_tokenizer(path: Path, text: Config, bos_text: str) -> Tokenizer:
    if not path.exists():
        raise FirstwordError(
            f"{path} is missing. transformers writes it from a tokenizer in any other form: "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
        )
    try:
        tokenizer: Tokenizer = Tokenizer.from_buffer(
            path.read_bytes().removeprefix(codecs.BOM_UTF8)
        )
    except Exception as error:  # The library raises nothing narrower.
        raise FirstwordError(f"Cannot read {path}: {error}.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.add_tokens(list(_tokens_added_later(tokenizer, text)))
    if text.flag("add_bos_token") and (start := tokenizer.token_to_id(bos_text)) is not None:
        prepend_bos(tokenizer, start)
    return tokenizer


def _tokens_added_later(tokenizer: Tokenizer, text: Config) -> Iterator[AddedToken]:
    """Some publishers list new special tokens only in tokenizer_config.json, with the next ids."""
    listed = text.section("added_tokens_decoder")
    token = tokenizer.get_vocab_size()
    while str(token) in listed:
        entry = listed.section(str(token))
        flags = {name: entry.flag(name) for name in ("special", "lstrip", "rstrip", "normalized")}
        yield AddedToken(entry.text("content"), **flags)
        token += 1


def _templates(folder: Path, text: Config) -> dict[str, str]:
    if "chat_template" not in text:
        text = Config.read(folder / "chat_template.json", optional=True)
    if isinstance(text.values.get("chat_template"), list):
        entries = [Config(entry, text.source) for entry in text.items("chat_template", dict)]
        inline = {entry.text("name"): entry.text("template") for entry in entries}
    else:
        inline = {"default": text.text("chat_template", "")}
    files = {name: folder / file for name, file in _TEMPLATE_FILES.items()}
    return inline | {name: read_text(path) for name, path in files.items() if path.exists()}


def _end_tokens(config: Config) -> list[int | None]:
    if type(token := config.values.get("eos_token_id")) is int:
        return [token]
    return [*config.items("eos_token_id", int, [])]


def _defaults(generation: Config) -> GenerationDefaults:
    for name, off in _UNAPPLIED.items():
        if name in generation and generation.values[name] != off:
            logging.getLogger(__name__).warning("%s: %s is not applied.", generation.source, name)
    samples = generation.flag("do_sample", True)
    return GenerationDefaults(
        temperature=generation.number("temperature", 1) if samples else 0.0,
        top_p=generation.number("top_p", 1, most=1),
        top_k=max(0, generation.whole("top_k", 0, least=-1)),
        min_p=generation.number("min_p", 0, most=1),
        repetition_penalty=generation.positive("repetition_penalty", 1),
    )
