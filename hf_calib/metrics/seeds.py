"""Compare two methods over several seeds, with an interval that covers both the seeds and the examples.

The examples' part is the paired bootstrap of the mean over seeds. The seeds' part is Student's interval of the
differences, seed by seed. Each end lies at the root of the sum of their squared distances (Zou and Donner, 2008). Noise
that belongs to one seed on one example is in both parts, so the interval errs on the wide side.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import stdtrit

from hf_calib.metrics.comparison import Difference, difference, judged
from hf_calib.metrics.intervals import Estimate


def mean_over_seeds(runs: Sequence[Estimate]) -> Estimate:
    """The runs' draws must come from one `Bootstrap`."""
    values = [run.value for run in runs if run.value is not None]
    if not runs or len(values) < len(runs):
        return Estimate()
    draws = [run.draws for run in runs if run.draws is not None]
    bounds = [run.error_bounds for run in runs if run.error_bounds is not None]
    return Estimate(
        float(np.mean(values)),
        draws=np.mean(draws, 0) if len(draws) == len(runs) else None,
        error_bounds=tuple(np.mean(bounds, 0)) if len(bounds) == len(runs) else None,
    )


def difference_over_seeds(a: Sequence[Estimate], b: Sequence[Estimate], direction: int) -> Difference:
    """`a` and `b` are in the same order of seeds. One seed shows nothing of the others, and gets no verdict."""
    found = difference(mean_over_seeds(a), mean_over_seeds(b), direction)
    if found.difference is None or len(a) == 1:
        return judged(found, 0)
    by_seed = np.array([run.value for run in a]) - np.array([run.value for run in b])
    seeds = float(stdtrit(len(a) - 1, 0.975) * by_seed.std(ddof=1)) / math.sqrt(len(a))
    below, above = (0 if end is None else end - found.difference for end in (found.low, found.high))
    low, high = found.difference - math.hypot(below, seeds), found.difference + math.hypot(above, seeds)
    return judged(replace(found, low=low, high=high), direction)
