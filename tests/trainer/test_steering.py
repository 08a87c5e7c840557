import numpy as np
import pytest
import torch
from scipy.optimize import brentq

from hf_calib.trainer.stepper import Steering
from tests import tiny

STEERED = {"smoothing_schedule": "auto", "learning_rate": 0.02, "lr_scheduler_type": "constant", "logging_steps": 1}


def path_of(trainer):
    return [entry["smoothing"] for entry in trainer.state.log_history if "smoothing" in entry]


@pytest.mark.parametrize(("accuracy", "expected"), [(0.81, 0.1), (0.95, 0.0), (0.2, 0.3)])
def test_it_settles_where_confidence_meets_accuracy(accuracy, expected):
    steering = Steering.planned(0.05, rows=100, slice_tokens=1, training_tokens=1e6, max_steps=1000)
    for step in steering.probe_steps:
        steering = steering.corrected(step, 0.9 * (1 - steering.smoothing_at(step)), accuracy, 3000)
    assert steering.smoothing_at(1000) == pytest.approx(expected, abs=1e-3)


def test_early_underconfidence_does_not_lower_it():
    steering = Steering.planned(0.1, rows=100, slice_tokens=1, training_tokens=1e6, max_steps=4040)
    for step in steering.probe_steps:
        steering = steering.corrected(step, 0.2, 0.3, 3000)
    assert [steering.smoothing_at(step) for step in (40, 3000, 3080)] == [0.1, 0.1, 0]


@pytest.mark.parametrize("family", ["t5", "gpt2"])
def test_an_overfitting_model_gets_more_smoothing_and_resumes_exactly(tmp_path, family):
    def build(name):
        model = tiny.model(family, **{"dropout_rate" if family == "t5" else "resid_pdrop": 0.1})
        saving = {"save_strategy": "steps", "save_steps": 8, "max_steps": 40, "smoothing_prior": "unigram"}
        return tiny.trainer(
            tmp_path / name, model, tiny.rows(family), tiny.rows(family, 60, seed=1), **STEERED, **saving
        )

    whole = build("whole")
    whole.train()
    assert path_of(whole)[0] == 0 < 0.1 < path_of(whole)[-1] == whole.record.smoothing
    for step in (8, 32):
        resumed = build(f"from {step}")
        resumed.train(tmp_path / "whole" / f"checkpoint-{step}")
        assert path_of(resumed) == path_of(whole)
        torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_probing_reads_a_small_share_and_leaves_training_as_it_was(tmp_path):
    rows, read = tiny.rows("gpt2", 64), {True: 0, False: 0}

    def count(module, given, named):
        read[module.training] += int(named["attention_mask"].sum())

    # On its own training data it stays underconfident, so ε stays 0.
    settings = STEERED | {"learning_rate": 0.003, "max_steps": 60}
    steered = tiny.trainer(tmp_path, tiny.model("gpt2", resid_pdrop=0.1), rows, rows, **settings)
    steered.model.register_forward_pre_hook(count, with_kwargs=True)
    steered.train()
    plain = tiny.trainer(
        tmp_path, tiny.model("gpt2", resid_pdrop=0.1), rows, **settings | {"smoothing_schedule": "constant"}
    )
    plain.train()
    assert 0 < read[False] < 0.11 * read[True]
    assert max(path_of(steered)) == 0
    torch.testing.assert_close(steered.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)


def test_token_repairs_agree_with_the_full_logits(tmp_path):
    from hf_calib.calibration.choosing import TokenScores
    from hf_calib.metrics.meter import temperature_curves

    logits = 4 * torch.randn(3000, 50, dtype=torch.float64)
    labels = torch.distributions.Categorical(logits=logits / 1.5).sample()
    curves = temperature_curves(logits.float(), labels, TokenScores.betas(1.4))
    evidence, rows = TokenScores(1.4, np.arange(3000) // 10, *(column.numpy() for column in curves)), np.arange(300)
    matched = evidence.candidates()["temperature matched to accuracy"].fit(rows)
    accuracy = (logits.argmax(1) == labels).double().mean()
    expected = brentq(lambda temperature: (logits / temperature).softmax(1).amax(1).mean() - accuracy, 1, 3)
    assert matched.temperature == pytest.approx(expected, rel=1e-3)
    nll = torch.nn.functional.cross_entropy(logits / matched.temperature, labels, reduction="none")
    np.testing.assert_allclose(evidence.repaired(matched, rows).nll, nll, atol=1e-3)
