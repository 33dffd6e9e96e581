"""Times a real backend's steps."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from time import perf_counter
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from firstword.serving.backends import Backend
from firstword.serving.scheduling.cost import StepShape
from firstword.serving.scheduling.sampling import Sampling
from firstword.serving.scheduling.step import Draw, Segment, Step
from firstword.tools.simulator.speed import STEP_SIZES, Steps

K = TypeVar("K", bound=Hashable)

_LEAST_PASSES, _MOST_PASSES = 3, 200
_LONGEST_STEP_S = 0.06  # Past the size that takes this long, time only grows in proportion.
_LEAST_SIZES = STEP_SIZES.index(48) + 1
_CHUNK_TOKENS, _STREAMS, _FAR = 32, 6, 1536


def time_in_turns(
    actions: Mapping[K, Callable[[], object]], least_s: float
) -> dict[K, NDArray[np.float64]]:
    """So that a machine whose speed wanders treats them all alike."""
    passes: list[list[float]] = []
    while len(passes) <= (_MOST_PASSES if sum(map(sum, passes)) < least_s else _LEAST_PASSES):
        passes.append(list(map(_time_s, actions.values())))
    return dict(zip(actions, np.array(passes[1:]).T, strict=True))  # The first one warms up.


def made_up_step(
    backend: Backend, start: int, count: int, streams: int = 1, sampling: Sampling | None = None
) -> Step:
    """Each stream has pages of its own, as far as they go round."""
    each = (start + count) // backend.page_tokens + 1
    draws = [Draw(sampling, 0)] if sampling else []
    return Step(
        [
            Segment(
                n, start, range(count), [(n * each + p) % backend.pages for p in range(each)], draws
            )
            for n in range(streams)
        ]
    )


def time_steps(backend: Backend, sampling: Sampling, context_tokens: int, least_s: float) -> Steps:
    """It overwrites pages, so the backend must serve nobody."""
    step, far = partial(made_up_step, backend), min(_FAR, context_tokens // 2)
    steps: dict[int | str, Step] = {}
    for size in STEP_SIZES:
        steps[size] = longest = step(0, size)
        if len(steps) >= _LEAST_SIZES and (
            4 * size > context_tokens or _time_s(partial(backend.run, longest)) > _LONGEST_STEP_S
        ):
            break
    sizes = STEP_SIZES[: len(steps)]
    steps |= {
        "far chunk": step(far, _CHUNK_TOKENS),
        "one": step(0, 1, 1, sampling),
        "several": step(0, 1, _STREAMS, sampling),
        "several far": step(far, 1, _STREAMS, sampling),
    }
    times_s = time_in_turns({key: partial(backend.run, s) for key, s in steps.items()}, least_s)
    mean_s = {key: np.minimum(each, 2 * np.median(each)).mean() for key, each in times_s.items()}

    def extra_s(longer: int | str, shorter: int | str, explained_s: float = 0.0) -> float:
        """Noise must not make a cost negative."""
        return float(max(mean_s[longer] - mean_s[shorter] - explained_s, 0.01 * mean_s[shorter]))

    pair_s = extra_s("far chunk", _CHUNK_TOKENS) / (far * _CHUNK_TOKENS)
    output_s = extra_s("several", _STREAMS, extra_s("one", 1)) / (_STREAMS - 1)
    layers_s = [mean_s[size] - pair_s * StepShape().plus(0, size).pairs for size in sizes]
    surprises = np.log([times_s[key] / mean_s[key] for key in steps])  # By step, then by pass.
    drifts = surprises.mean(axis=0)
    return Steps(
        layers_s=tuple(np.maximum.accumulate(layers_s).tolist()),
        head_s=extra_s("one", 1, output_s),
        output_s=output_s,
        pair_s=pair_s,
        key_s=extra_s("several far", "several", _STREAMS * far * pair_s) / (_STREAMS * far),
        noise=float((surprises - drifts).std()),
        drift=float(drifts.std()),
    )


def _time_s(action: Callable[[], object]) -> float:
    began_s = perf_counter()
    action()
    return perf_counter() - began_s
