import json

import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from transformers import AutoModelForSeq2SeqLM

from hf_calib import Desmoother, apply_calibration
from tests import tiny
from tests.oracles import dense_loss

TRAINING = {"max_steps": 30, "learning_rate": 0.02, "label_smoothing_factor": 0.2, "smoothing_prior": "unigram"}


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("family", ["bart", "gpt2"])
def test_the_temperature_minimises_nll_in_a_few_passes(tmp_path, family, fused):
    model, rows, passes = tiny.model(family), tiny.rows(family, 16), []
    trainer = tiny.trainer(
        tmp_path, model, rows[:12], rows, fused_loss=fused, per_device_eval_batch_size=16, **TRAINING
    )
    trainer.train()
    with torch.no_grad():
        logits, targets = tiny.logits_and_targets(model.eval(), rows)
    expected = minimize_scalar(lambda log_t: dense_loss(logits / np.exp(log_t), targets, 0).item(), (-1, 1))
    model.register_forward_hook(lambda *args: passes.append(1))
    assert trainer.fit_temperature() == pytest.approx(np.exp(expected.x), rel=1e-3)
    assert len(passes) <= 6
    assert trainer.score_rows(rows, calibrated=True).metrics["test_nll"] == pytest.approx(expected.fun, rel=1e-5)


def test_it_is_saved_applied_on_loading_and_dropped_by_more_training(tmp_path):
    rows = tiny.rows("bart", 16)
    trainer = tiny.trainer(tmp_path, tiny.model("bart"), rows[:12], rows, **TRAINING)
    trainer.train()
    trainer.save_model()
    model, tokens = AutoModelForSeq2SeqLM.from_pretrained(tmp_path), torch.tensor([rows[0]["input_ids"]])
    with pytest.raises(ValueError, match="no fitted temperature"):
        apply_calibration(model)
    temperature, raw = trainer.fit_temperature(), model(tokens).logits
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    first = model.generate(tokens, **options).logits[0]
    apply_calibration(apply_calibration(model))
    torch.testing.assert_close(model(tokens).logits, raw / temperature)
    torch.testing.assert_close(model.generate(tokens, **options).logits[0], first / temperature)
    torch.testing.assert_close(
        apply_calibration(model, method="desmooth")(tokens).logits, Desmoother(0.2, trainer.prior).log_probs(raw)
    )
    trainer.train()
    trainer.save_model()
    assert json.loads((tmp_path / "calibration.json").read_text())["temperatures"]["temperature"] is None


def test_desmoothing_inverts_smoothing():
    truth, prior = torch.rand(4, 6).softmax(-1), torch.rand(6).softmax(-1)
    smoothed = (0.7 * truth + 0.3 * prior).log() + 5
    torch.testing.assert_close(Desmoother(0.3, prior).log_probs(smoothed).exp(), truth)
    floored = Desmoother(0.3, floor=0.01).log_probs(torch.tensor([0.95, 0.05, 0.0]).log()).exp()
    torch.testing.assert_close(floored, torch.tensor([0.85, 0.01, 0.0]) / 0.86)


def test_desmoothing_as_a_logits_processor():
    model, tokens = tiny.model("bart").eval(), torch.tensor([[4, 5, tiny.EOS]])
    options = {
        "max_new_tokens": 1,
        "output_scores": True,
        "output_logits": True,
        "return_dict_in_generate": True,
        "num_beams": 2,
    }
    found = model.generate(tokens, logits_processor=[Desmoother(0.1, floor=1e-4)], **options)
    expected = (found.logits[0].softmax(-1) - 0.1 / tiny.CLASSES).clamp_min(1e-4)
    torch.testing.assert_close(found.scores[0].exp(), expected / expected.sum(-1, keepdim=True))
