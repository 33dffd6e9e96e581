"""Prompts that ask a code model for what goes between a prefix and a suffix."""

from dataclasses import dataclass

from firstword.serving.text.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class Infill:
    before_prefix: str
    before_suffix: str
    before_middle: str  # Empty if the suffix goes first, and the middle just continues the prefix.
    ends: tuple[str, ...] = ()  # These end a middle, though a checkpoint may not say so.

    def prompt(self, prefix: str, suffix: str) -> str:
        prefix, suffix = self.before_prefix + prefix, self.before_suffix + suffix
        return prefix + suffix + self.before_middle if self.before_middle else suffix + prefix

    def end_tokens(self, vocabulary: Vocabulary) -> frozenset[int]:
        tokens = map(vocabulary.token_for, self.ends)
        return frozenset(token for token in tokens if token is not None)


_KNOWN = (
    Infill(  # Qwen, CodeGemma
        "<|fim_prefix|>",
        "<|fim_suffix|>",
        "<|fim_middle|>",
        ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|file_separator|>"),
    ),
    Infill(  # StarCoder, Granite
        "<fim_prefix>", "<fim_suffix>", "<fim_middle>", ("<|endoftext|>", "<file_sep>")
    ),
    Infill(  # DeepSeek Coder
        "<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"
    ),
    Infill("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>", ("\u2581<EOT>",)),  # Code Llama
    Infill("[PREFIX]", "[SUFFIX]", ""),  # Codestral
)


def find_infill(vocabulary: Vocabulary) -> Infill | None:
    for infill in _KNOWN:
        if None not in map(vocabulary.token_for, (infill.before_prefix, infill.before_suffix)):
            return infill
    return None
