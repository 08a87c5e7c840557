"""cuDNN's attention, the Hub's kernels, and what else only a GPU would show."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from transformers import TrainerCallback

import hf_calib
from hf_calib import CalibrationMeter
from hf_calib.calibration.repairs import Repair
from hf_calib.losses.priors import confusion_prior, similarity_prior
from hf_calib.modeling.generation import generate_scored
from hf_calib.modeling.loading import load_model
from hf_calib.modeling.trials import observing, trial
from tests import tiny
from tests.pretend_device import DEVICE, pretend_device


@pytest.fixture
def cudnn_at_each_call(monkeypatch):
    seen, attention = [], torch.nn.functional.scaled_dot_product_attention

    def noting(*args, **kwargs):
        seen.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attention(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    return seen


def test_cudnns_attention_is_off_where_shapes_vary_and_only_in_our_calls(tmp_path, cudnn_at_each_call):
    in_callbacks = []

    class Look(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            in_callbacks.append(torch.backends.cuda.cudnn_sdp_enabled())

    rows, settings = tiny.rows("bart", 12), {"per_device_train_batch_size": 2, "generation_max_length": 5}
    trainer = tiny.trainer(tmp_path, tiny.model("bart"), rows, rows, max_steps=6, callbacks=[Look()], **settings)
    trainer.train()
    assert sum(cudnn_at_each_call) == 3  # The first step's three calls, before a second shape was met.
    cudnn_at_each_call.clear()
    trainer.save_report(rows)
    hf_calib.load(tmp_path).predict(["a b c"])
    assert cudnn_at_each_call and not any(cudnn_at_each_call)
    assert all(in_callbacks) and torch.backends.cuda.cudnn_sdp_enabled()


def test_it_stays_on_for_training_on_one_shape(tmp_path, cudnn_at_each_call):
    rows = [{"input_ids": [4, 5, 6, 7]}] * 5
    tiny.trainer(tmp_path, tiny.model("llama"), rows, max_steps=4, per_device_train_batch_size=2).train()
    assert cudnn_at_each_call[-4:] == [True] * 4


@pytest.fixture
def hub_kernels(monkeypatch):
    """Transformers fetches through this, as it would on a GPU. `modes` has that of each fetch."""
    hub = SimpleNamespace(fails_for=None, modes=[])

    def fetch(model, mode, **_):
        from kernels._internals.layer.layer import _KERNEL_MAPPING

        if _KERNEL_MAPPING.get():  # Going back to PyTorch's own needs no fetch.
            if hub.fails_for and hub.fails_for in str(mode):
                raise ValueError("Cannot reach kernels-community/activation: offline mode is enabled.")
            hub.modes.append(str(mode))

    monkeypatch.setattr(transformers.integrations.hub_kernels, "_kernels_kernelize", fetch)
    return hub


@pytest.mark.parametrize("mode", ["TRAINING", "INFERENCE"])
def test_a_model_whose_hub_kernels_cannot_be_fetched_trains_without_them(tmp_path, saved_model, hub_kernels, mode):
    model, teacher = (transformers.AutoModelForCausalLM.from_pretrained(saved_model("llama")) for _ in range(2))
    hub_kernels.fails_for, rows = mode, tiny.rows("llama")
    assert model.use_kernels
    trainer = tiny.trainer(tmp_path / "out", model, rows, rows, teacher=teacher, max_steps=2)
    assert trainer.train().global_step == 2 and trainer.evaluate()["eval_nll"] > 0 and not model.use_kernels


def test_our_own_loading_fetches_none(saved_model, hub_kernels, classify):
    load_model("causal", str(saved_model("llama"))).train()
    hf_calib.load(classify("--max_steps 1")).predict(["a k"])
    assert hub_kernels.modes == []


def test_looking_at_a_model_leaves_it_the_kernels_of_its_mode(saved_model, hub_kernels):
    model = transformers.AutoModelForCausalLM.from_pretrained(saved_model("llama"))
    for training, looking in ((True, observing), (False, trial)):
        with looking(model.train(training)):
            pass
        assert model.training == training == ("TRAINING" in hub_kernels.modes[-1])


def test_a_trial_seeds_every_device_of_a_device_map_and_puts_each_back():
    states = {torch.device("cuda", index): f"earlier {index}" for index in range(3)}
    model = torch.nn.Module()
    model.parameters = lambda: [SimpleNamespace(device=device) for device in list(states)[:2]]
    functions = {"get_rng_state": states.get, "set_rng_state": lambda state, device: states.update({device: state})}
    seeded = SimpleNamespace(manual_seed=lambda seed: SimpleNamespace(get_state=lambda: seed))
    with patch.multiple(torch.cuda, **functions), patch.object(torch, "Generator", lambda device: seeded):
        with trial(model):
            assert list(states.values()) == [0, 0, "earlier 2"]
        assert list(states.values()) == ["earlier 0", "earlier 1", "earlier 2"]


def test_scores_survive_a_model_that_writes_over_its_last_logits():
    """As one does that is replayed from a graph, under a static cache."""
    options, buffers = {"max_new_tokens": 5, "num_beams": 3}, {}

    def into_one_buffer(module, given, outputs):
        outputs.logits = buffers.setdefault(outputs.logits.shape, outputs.logits).copy_(outputs.logits)

    model, batch = tiny.model("bart").eval(), {"input_ids": torch.tensor([[4, 5, 6, 1], [7, 8, 9, 1]])}
    expected = generate_scored(model, batch, options, tiny.PAD, Repair())
    with pretend_device(), model.to(DEVICE).register_forward_hook(into_one_buffer):
        found = generate_scored(model, {"input_ids": batch["input_ids"].to(DEVICE)}, options, tiny.PAD, Repair())
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one.log_probs, other.log_probs, atol=1e-5)


def test_no_float64_reaches_apples_gpu():
    probs, labels, counts = torch.rand(6, 3).softmax(1), torch.tensor([0, 1, 2, 0, 1, 2]), torch.rand(3, 3)

    def results(device):
        meter = CalibrationMeter()
        meter.update(probs=probs.to(device), labels=labels.to(device))
        return meter.compute(), confusion_prior(counts.to(device)), similarity_prior(counts.to(device))

    expected = results("cpu")
    with pretend_device():
        found = results(DEVICE)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)
