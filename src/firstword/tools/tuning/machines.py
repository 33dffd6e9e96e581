"""The settings that change how fast a step is. They are timed, as no simulation could know."""

from dataclasses import replace

from firstword import machine
from firstword.serving.backends.choice import OnCpu, choose
from firstword.settings import Settings
from firstword.tools.simulator.calibration import Calibrator
from firstword.tools.simulator.speed import Speed


def time_machines(
    current: Settings, calibrator: Calibrator, *, any_precision: bool
) -> dict[Settings, Speed]:
    speeds = {current: (speed := calibrator.speed(current))}
    if not isinstance(choose(current), OnCpu):
        return speeds
    cores = machine.usable_cores()
    # cores - 1 leaves a core to HTTP. Half may do where memory bandwidth is the limit.
    threads = {cores, max(1, cores - 1), max(1, cores // 2)} - {current.threads or cores}
    others = [replace(current, threads=count) for count in sorted(threads)]
    if any_precision:
        others.append(replace(current, precision="q4" if current.precision != "f32" else "q8"))
    for settings in others:
        if settings not in speeds:
            speeds[settings] = calibrator.speed(settings, like=speed)
    return speeds
