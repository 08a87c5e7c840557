import datasets
import numpy as np
import pytest
import torch
from transformers import DataCollatorForSeq2Seq, Seq2SeqTrainer, Seq2SeqTrainingArguments, TrainingArguments

from hf_calib import CalibTrainer
from tests import tiny
from tests.oracles import dense_loss, hard_label_metrics


def expected_metrics(model, rows, smoothing, prefix="eval"):
    with torch.no_grad():
        logits, targets = tiny.logits_and_targets(model.eval(), rows)
    metrics = hard_label_metrics(logits, targets) | {"loss": dense_loss(logits, targets, smoothing).item()}
    return {f"{prefix}_{name}": value for name, value in metrics.items()}


def assert_reports(found, expected):
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5, abs=1e-7)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("batch_size", [1, 4, 16])
@pytest.mark.parametrize("family", ["t5", "bart", "gpt2", "gemma2", "bert", "mixtral"])
def test_metrics_are_means_over_tokens_against_hard_labels(tmp_path, family, batch_size, fused):
    model, rows = tiny.model(family), tiny.rows(family, 11)
    rows[3]["labels"] = [-100] * len(rows[3]["labels"])
    settings = {"per_device_eval_batch_size": batch_size, "label_smoothing_factor": 0.1, "fused_loss": fused}
    assert_reports(tiny.trainer(tmp_path, model, **settings).evaluate(rows), expected_metrics(model, rows, 0.1))


def test_streams_and_named_sets(tmp_path):
    model, rows = tiny.model("t5"), tiny.rows("t5", 11)
    stored = datasets.Dataset.from_list(rows)
    sets = {"stream": stored.to_iterable_dataset(), "part": stored.select([7, 2, 5]).with_format("torch")}
    metrics = tiny.trainer(tmp_path, model, evaluate=sets).evaluate()
    assert_reports(metrics, expected_metrics(model, rows, 0, "eval_stream"))
    assert_reports(metrics, expected_metrics(model, [rows[7], rows[2], rows[5]], 0, "eval_part"))


def test_random_masks_do_not_depend_on_the_batch_size(tmp_path):
    rows = [{"input_ids": row["input_ids"]} for row in tiny.rows("gpt2", 40)]
    one, many = (
        tiny.trainer(tmp_path, tiny.model("bert"), per_device_eval_batch_size=size).evaluate(rows) for size in (1, 16)
    )
    assert one["eval_tokens"] == many["eval_tokens"] > 10
    assert one["eval_nll"] == pytest.approx(many["eval_nll"], rel=1e-5)


def test_a_broken_batch_is_not_dropped(tmp_path):
    model, rows = tiny.model("llama"), [{"input_ids": [4, 5, 6]}, {"input_ids": [7, 8, 9]}]
    model.get_input_embeddings().weight.data[7] = torch.nan
    metrics = tiny.trainer(tmp_path, model, per_device_eval_batch_size=1).evaluate(rows)
    assert np.isnan([metrics["eval_loss"], metrics["eval_perplexity"]]).all()


def test_generation_keeps_the_order_the_metrics_and_its_length(tmp_path):
    model, rows, seen = tiny.model("bart"), tiny.rows("bart", 7), []
    model.generation_config.suppress_tokens = [tiny.EOS, tiny.PAD]
    settings = {"predict_with_generate": True, "per_device_eval_batch_size": 3, "label_smoothing_factor": 0.1}
    trainer = tiny.trainer(tmp_path, model, compute_metrics=lambda found: seen.append(found) or {"own": 1}, **settings)
    output = trainer.predict(rows, max_new_tokens=6)
    assert_reports(output.metrics, expected_metrics(model, rows, 0.1, "test") | {"test_own": 1})
    alone = [model.generate(torch.tensor([row["input_ids"]]), max_new_tokens=6)[0].tolist() for row in rows]
    assert len(set(map(tuple, alone))) > 1
    assert output.predictions.tolist() == seen[0].predictions.tolist() == [row + [tiny.PAD] * 13 for row in alone]
    assert [labels[labels != -100].tolist() for labels in seen[0].label_ids] == [row["labels"] for row in rows]
    assert trainer.predict([{"input_ids": rows[0]["input_ids"]}]).predictions.shape[1] > 200
    assert model.generation_config.max_length is None


def test_compute_metrics_gets_what_the_stock_trainer_gives(tmp_path):
    model, rows, seen = tiny.model("t5"), tiny.rows("t5", 7), []
    for kind in (Seq2SeqTrainer, CalibTrainer):
        trainer = tiny.trainer(
            tmp_path,
            model,
            kind=kind,
            arguments=Seq2SeqTrainingArguments,
            data_collator=DataCollatorForSeq2Seq(tiny.tokenizer(), model),
            compute_metrics=lambda found: seen.append(found) or {"accuracy": 7},
            include_for_metrics=["inputs"],
            per_device_eval_batch_size=3,
        )
        assert trainer.evaluate(rows)["eval_accuracy"] == 7
    stock, ours = seen
    real = stock.label_ids != -100
    assert len(ours.predictions) == len(stock.predictions)
    np.testing.assert_array_equal(ours.label_ids, stock.label_ids)
    np.testing.assert_array_equal(ours.inputs.clip(0), stock.inputs.clip(0))
    np.testing.assert_allclose(ours.predictions[0][real], stock.predictions[0][real], atol=1e-5)


def test_metrics_batch_by_batch(tmp_path):
    calls = []

    def compute_metrics(found, compute_result):
        calls.append((len(found.label_ids), compute_result))
        return {"calls": len(calls)}

    trainer = tiny.trainer(tmp_path, tiny.model("gpt2"), compute_metrics=compute_metrics, batch_eval_metrics=True)
    assert trainer.evaluate(tiny.rows("gpt2", 11))["eval_calls"] == 2
    assert calls == [(8, False), (3, True)]


def test_scores_of_rows_come_in_order(tmp_path):
    model, rows = tiny.model("gpt2"), tiny.rows("gpt2", 11)
    scored = tiny.trainer(tmp_path, model, per_device_eval_batch_size=4).score_rows(rows)
    assert [row.label.tolist() for row in scored.scores] == [row["labels"][1:] for row in rows]
    expected = [dense_loss(*tiny.logits_and_targets(model, [row]), 0).item() for row in rows]
    assert [row.nll.mean().item() for row in scored.scores] == pytest.approx(expected, rel=1e-5)


def test_a_loader_from_a_subclass(tmp_path):
    class OwnLoader(CalibTrainer):
        def get_eval_dataloader(self, rows=None):
            return self.accelerator.prepare(torch.utils.data.DataLoader(rows, 3, collate_fn=self.data_collator))

    model, rows = tiny.model("t5"), tiny.rows("t5", 7)
    trainer = tiny.trainer(tmp_path, model, kind=OwnLoader, arguments=TrainingArguments)
    assert_reports(trainer.evaluate(rows), expected_metrics(model, rows, 0))


@pytest.mark.parametrize(("batch_size", "smoothing"), [(37, 0.1)])
@pytest.mark.slow
def test_t5_small_on_multi30k(tmp_path, real_data, batch_size, smoothing):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer, model = (kind.from_pretrained("google-t5/t5-small") for kind in (AutoTokenizer, AutoModelForSeq2SeqLM))
    english, german = (
        (real_data / "multi30k" / f"val.{side}").read_text("utf-8").splitlines() for side in ("en", "de")
    )
    rows = datasets.Dataset.from_dict(
        dict(tokenizer([f"translate English to German: {line}" for line in english], text_target=german))
    )
    settings = {"per_device_eval_batch_size": batch_size, "label_smoothing_factor": smoothing}
    metrics = tiny.trainer(tmp_path, model, processing_class=tokenizer, **settings).evaluate(rows)
    assert metrics["eval_tokens"] == 21_054
    found = [metrics[f"eval_{name}"] for name in ("nll", "perplexity", "accuracy", "ece")]
    assert found == pytest.approx([1.14846, 3.1533, 0.74660, 0.01472], abs=6e-5)
    assert np.exp(metrics["eval_loss"]) == pytest.approx(27.6, abs=0.5)
