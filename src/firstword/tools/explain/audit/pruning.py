"""Drops the least informative sentences, as a small model scores them."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from firstword.tools.explain.audit.markup import (
    Masker,
    holds_block,
    is_sentence,
    join_without,
    sentences,
)
from firstword.tools.explain.audit.parts import Block, PromptPart

# The mean of -log p, in nats, over the tokens of the second text when it follows the first.
Surprise = Callable[[str, str], float]
Message = Sequence[Block]

_PRUNED = (PromptPart.SYSTEM, PromptPart.CONTEXT)


class Pruner:
    """Text that only one request has is judged by how well it predicts that request's question.

    Text that requests share is judged by its own surprise, so that it comes out the same in all of
    them and stays cached.
    """

    def __init__(self, requests: Iterable[Sequence[Message]], keep: float, surprise: Surprise):
        self._keep = keep
        self._surprise = functools.cache(surprise)
        self._uses = Counter(
            block.text for request in requests for block in {b for each in request for b in each}
        )

    def prune(self, request: Sequence[Message]) -> list[list[Block]]:
        asked = [
            text for message in request for part, text in message if part is PromptPart.QUESTION
        ]
        return [self._prune(message, "".join(asked).strip()) for message in request]

    def _prune(self, message: Message, question: str) -> list[Block]:
        texts = [block.text for block in message]
        own = []
        for index, (part, text) in enumerate(message):
            if part is PromptPart.CONTEXT and question and self._uses[text] == 1:
                own.append(index)
            elif part in _PRUNED:
                [texts[index]] = self._shorten([text], "")
        for index, text in zip(own, self._shorten([texts[i] for i in own], question), strict=True):
            texts[index] = text
        return [Block(block.part, text) for block, text in zip(message, texts, strict=True) if text]

    def _shorten(self, texts: Sequence[str], question: str) -> list[str]:
        """These paragraphs share one budget, which the best sentence may overrun."""
        masker = Masker()
        cut = [[text] if holds_block(text) else sentences(text) for text in map(masker.hide, texts)]
        candidates = {
            (paragraph, index): masker.reveal(piece).strip()
            for paragraph, pieces in enumerate(cut)
            for index, piece in enumerate(pieces)
            if is_sentence(piece)
        }

        def worth(place: tuple[int, int]) -> float:
            if question:
                return -self._surprise(f"{candidates[place]}\n\nA question about that:\n", question)
            before = candidates.get((place[0], place[1] - 1), "")
            return self._surprise(f"{before}\n", candidates[place])

        ranked = sorted(candidates, key=worth, reverse=True) if len(candidates) > 1 else []
        room = self._keep * sum(map(len, candidates.values()))
        dropped: list[set[int]] = [set() for _ in cut]
        for rank, place in enumerate(ranked):
            if rank and len(candidates[place]) / 2 > room:
                dropped[place[0]].add(place[1])
            else:
                room -= len(candidates[place])
        return [masker.reveal(join_without(*each)) for each in zip(cut, dropped, strict=True)]
