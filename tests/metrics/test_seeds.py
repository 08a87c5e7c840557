import numpy as np
import pytest
from scipy import stats

from hf_calib.metrics.comparison import difference_over_seeds
from hf_calib.metrics.intervals import Bootstrap, Estimate


def mean_of(count):
    bootstrap = Bootstrap(np.arange(count))
    return lambda scores: Estimate.from_draws(bootstrap.mean(scores))


def test_without_examples_it_is_the_paired_t_interval():
    a, b = [0.71, 0.74, 0.80], [0.60, 0.66, 0.69]
    found = difference_over_seeds([Estimate(x) for x in a], [Estimate(x) for x in b], 1)
    assert (found.low, found.high) == pytest.approx(tuple(stats.ttest_rel(a, b).confidence_interval()))
    assert found.verdict == "A"


def test_one_seed_gives_no_verdict_however_large_the_gap():
    mean = mean_of(200)
    scores = np.random.default_rng(0).normal(size=(2, 200))
    found = difference_over_seeds([mean(scores[0] + 5)], [mean(scores[1])], 1)
    assert found.low > 4
    assert found.verdict == "cannot tell"


@pytest.mark.parametrize(("of_seeds", "of_examples"), [(0.3, 0.1), (0.01, 1), (0.1, 1)])
def test_the_interval_holds_the_truth_whichever_noise_is_larger(of_seeds, of_examples):
    generator, mean, held = np.random.default_rng(0), mean_of(100), []
    for _ in range(300):
        noise = of_seeds * generator.normal(size=(3, 1)) + of_examples * generator.normal(size=100)
        baseline = generator.normal(size=(3, 100))
        found = difference_over_seeds(list(map(mean, baseline + 0.5 + noise)), list(map(mean, baseline)), 1)
        held.append(found.low <= 0.5 <= found.high)
    assert 0.92 <= np.mean(held) < 0.995
