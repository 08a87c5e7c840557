"""What training and measuring cost, in bytes and in passes through the model."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from hf_calib.trainer.objectives import tokens as memo
from tests import tiny
from tests.oracles import hard_label_metrics


def peak_mib(run):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        run()
    events = [event for event in profiled.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return float(torch.tensor(changes).cumsum(0).max()) / 2**20


@pytest.mark.parametrize(("family", "action"), [("gemma2", "train"), ("bart", "evaluate")])
def test_memory_does_not_grow_with_rows_times_words(tmp_path, family, action):
    """At 640 rows, logits for one position of each would take 122 MiB, and the real ones six times that."""
    peaks = []
    for size in (64, 640):
        rows, sizes = tiny.rows(family, size), {f"per_device_{use}_batch_size": size for use in ("train", "eval")}
        model = tiny.model(family, vocab_size=50_000)
        trainer = tiny.trainer(tmp_path, model, rows, rows, max_steps=1, label_smoothing_factor=0.1, **sizes)
        trainer.evaluate(rows[:2])  # The probe is not what is measured.
        peaks.append(peak_mib(getattr(trainer, action)))
    assert peaks[1] - peaks[0] < 40


@pytest.mark.parametrize("has_room", [True, False])
def test_a_repair_and_its_report_run_the_model_once_for_each_split(tmp_path, monkeypatch, has_room):
    monkeypatch.setattr(memo, "_MOST_BYTES", 1 << 20 if has_room else 0)
    model, rows, passes = tiny.model("gpt2"), tiny.rows("gpt2", 60), []
    trainer = tiny.trainer(tmp_path, model, None, rows[:40], per_device_eval_batch_size=20)
    trainer.evaluate()
    hook = model.register_forward_hook(lambda *_: passes.append(1))
    results = trainer.save_report(rows[40:], repair="temperature")
    hook.remove()
    assert len(passes) == 3 if has_room else len(passes) > 10
    logits, targets = tiny.logits_and_targets(model, rows[40:])
    expected = hard_label_metrics(logits.detach() / results["temperature"], targets)
    assert results["test_repaired_nll"] == pytest.approx(expected["nll"], rel=1e-5)
