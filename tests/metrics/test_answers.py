import numpy as np
import pytest

from hf_calib.metrics.answers import Answers, GradedAnswers, JudgedAnswers
from hf_calib.metrics.intervals import Bootstrap
from hf_calib.metrics.names import SMALL_ERROR


def share_called_off(rows, overconfidence):
    draw, bootstrap, verdicts = np.random.default_rng(0), Bootstrap(np.arange(rows), draws=200), []
    for _ in range(100):
        said = draw.uniform(0.85, 0.99, rows)
        answers = GradedAnswers(
            **vars(Answers.of(np.zeros(rows), said)), right=draw.random(rows) < said - overconfidence
        )
        verdicts.append(JudgedAnswers(answers, said, True, bootstrap).least_error > SMALL_ERROR)
    return np.mean(verdicts)


@pytest.mark.parametrize("rows", [8, 15, 40])
def test_a_perfect_model_is_not_called_off_because_a_few_answers_are_all_right(rows):
    assert share_called_off(rows, 0) <= 0.05


def test_a_clearly_overconfident_model_is_called_off_on_few_answers():
    assert share_called_off(40, 0.35) >= 0.9
