"""The settings that change how fast a step is. They are timed, as no simulation could know."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from firstword import machine
from firstword.serving.backends.cpu.backend import CpuBackend
from firstword.serving.backends.timing import synthetic_step, time_interleaved
from firstword.settings import Settings
from firstword.tools.simulator.calibration import Calibrator
from firstword.tools.simulator.speed import Speed
from firstword.tools.tuning.gates import chance_of_luck

_TIMING_S = 3.0
_STEP_TOKENS = (29, 43)  # Primes, which favour no tile.
_LEAST_GAIN, _MOST_LUCK = 0.02, 0.01


def time_machines(
    current: Settings, calibrator: Calibrator, *, any_precision: bool
) -> dict[Settings, Speed]:
    speeds = {current: (speed := calibrator.speed(current))}
    runtime = calibrator.load(replace(current, cache_dir=None))
    with closing(runtime):
        if not isinstance(backend := runtime.backend, CpuBackend):
            return speeds
        tiled = replace(current, tile_tokens=quickest_tile(backend, current.tile_tokens))
    cores = machine.usable_cores()
    # cores - 1 leaves a core to HTTP. Half may do where memory bandwidth is the limit.
    threads = {cores, max(1, cores - 1), max(1, cores // 2)} - {current.threads or cores}
    others = [tiled, *(replace(tiled, threads=count) for count in sorted(threads))]
    if any_precision:
        others.append(replace(tiled, precision="q4" if current.precision != "f32" else "q8"))
    for settings in others:
        if settings not in speeds:
            speeds[settings] = calibrator.speed(settings, like=speed)
    return speeds


def quickest_tile(backend: CpuBackend, current: int | None) -> int | None:
    """The register tile that is fastest here, or `current` unless that is significantly slower."""
    steps = [synthetic_step(backend, 0, tokens) for tokens in _STEP_TOKENS]

    def run_with(tile: int | None) -> None:
        backend.set_tile(tile)
        for step in steps:
            step()

    widest = backend.widest_tile
    tiles = [current, *range(widest, widest // 3, -max(1, widest // 8))]
    times_s = time_interleaved({tile: partial(run_with, tile) for tile in tiles}, _TIMING_S)
    best = min(times_s, key=lambda tile: float(np.median(times_s[tile])))
    ratios = np.log(times_s[best] / times_s[current])
    wins = ratios.mean() < -_LEAST_GAIN and chance_of_luck(ratios.tolist()) < _MOST_LUCK
    return best if wins else current
