"""Times a step that can be repeated for as long as a trial lasts."""

from collections.abc import Callable
from time import perf_counter

WARM_UP_SHARE = 0.2
LEAST_STEPS = 8  # more than can be in flight, so that a warm-up has used every buffer


def repeat(step: Callable[[], object], seconds: float) -> float:
    """Repeats `step` for `seconds`, and returns the mean time for one."""
    count, start = 0, perf_counter()
    while (elapsed := perf_counter() - start) < seconds or count < LEAST_STEPS:
        step()
        count += 1
    return elapsed / count


def mean_time(step: Callable[[], object], seconds: float) -> float:
    """The mean time for `step` during `seconds`, after a warm-up."""
    step()  # The first one may wait for processes and threads to start.
    repeat(step, seconds * WARM_UP_SHARE)
    return repeat(step, seconds)


def samples(step: Callable[[], float], seconds: float) -> list[float]:
    """What `step` returns during `seconds`, after a warm-up, in ascending order."""
    values: list[float] = []
    repeat(step, seconds * WARM_UP_SHARE)
    repeat(lambda: values.append(step()), seconds)
    return sorted(values)


def time_of(step: Callable[[], object]) -> float:
    start = perf_counter()
    step()
    return perf_counter() - start
