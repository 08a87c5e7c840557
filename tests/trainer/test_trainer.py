"""Stock scripts, schedules, logs and bad input."""

import math

import datasets
import pytest
import torch
import torch.nn.functional as F
from transformers import (
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainingArguments,
)

from hf_calib import CalibArguments, CalibTrainer, smoothed_cross_entropy
from tests import tiny
from tests.oracles import dense_loss

FEW_STEPS = {"num_train_epochs": 2, "per_device_train_batch_size": 3, "optim": "sgd", "learning_rate": 0.1}


def weights_after(tmp_path, build, rows, kinds, **settings):
    for kind in kinds:
        trainer = tiny.trainer(tmp_path, build(), rows, kind=kind, **FEW_STEPS, **settings)
        trainer.train()
        yield trainer.model.state_dict()


def test_a_stock_seq2seq_script_trains_to_the_same_weights(tmp_path):
    collator = DataCollatorForSeq2Seq(tiny.tokenizer(), tiny.model("t5"))
    settings = {"arguments": Seq2SeqTrainingArguments, "data_collator": collator, "label_smoothing_factor": 0.1}
    runs = weights_after(
        tmp_path,
        lambda: tiny.model("t5", dropout_rate=0.1),
        tiny.rows("t5"),
        (Seq2SeqTrainer, CalibTrainer),
        **settings,
    )
    torch.testing.assert_close(*runs)


def test_a_regression_script_keeps_its_own_loss(tmp_path):
    rows = [{"input_ids": row["input_ids"], "label": number / 3} for number, row in enumerate(tiny.rows("bert"))]

    def build():
        return tiny.model("bert", "SequenceClassification", num_labels=1)

    torch.testing.assert_close(
        *weights_after(tmp_path, build, rows, (Trainer, CalibTrainer), arguments=TrainingArguments)
    )
    assert "eval_nll" not in tiny.trainer(tmp_path, build()).evaluate(rows)
    with pytest.raises(ValueError, match="regression model"):
        tiny.trainer(tmp_path, build(), rows, label_smoothing_factor=0.1).train()


def test_a_subclass_with_its_own_loss_behaves_as_under_the_stock_trainer(tmp_path):
    def with_own_loss(parent):
        class Own(parent):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                outputs = model(**inputs)
                return (2 * outputs.loss, outputs) if return_outputs else 2 * outputs.loss

        return Own

    settings = {"gradient_accumulation_steps": 2, "data_collator": DataCollatorForSeq2Seq(tiny.tokenizer())}
    kinds = with_own_loss(Trainer), with_own_loss(CalibTrainer)
    torch.testing.assert_close(*weights_after(tmp_path, lambda: tiny.model("t5"), tiny.rows("t5"), kinds, **settings))
    metrics = tiny.trainer(tmp_path, tiny.model("t5"), kind=kinds[1]).evaluate(tiny.rows("t5"))
    assert metrics["eval_loss"] == pytest.approx(2 * metrics["eval_nll"], rel=1e-5)


def test_compute_loss_func_without_smoothing(tmp_path):
    def loss_of(outputs, labels, num_items_in_batch):
        return smoothed_cross_entropy(outputs.logits, labels, smoothing=0.3)

    model, rows = tiny.model("t5"), tiny.rows("t5")
    expected = tiny.expected_gradients(model, dense_loss(*tiny.logits_and_targets(model, rows), 0.3))
    tiny.assert_same_gradients(tiny.trained_gradients(tmp_path, model, rows, compute_loss_func=loss_of)[1], expected)


def test_a_plain_module_without_a_loss(tmp_path):
    class Bigram(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = torch.nn.Embedding(tiny.CLASSES, 8), torch.nn.Linear(8, tiny.CLASSES)

        def forward(self, input_ids, attention_mask=None, labels=None):
            return {"logits": self.head(self.embed(input_ids))}

    model, rows = Bigram(), tiny.rows("gpt2")
    inputs, targets = (
        torch.tensor([token for row in rows for token in row["labels"][part]]) for part in (slice(-1), slice(1, None))
    )
    expected = F.cross_entropy(model(inputs)["logits"], targets).item()
    assert tiny.trainer(tmp_path, model).evaluate(rows)["eval_nll"] == pytest.approx(expected, rel=1e-5)


def test_model_init_is_followed(tmp_path):
    rows, settings = tiny.rows("t5"), {**FEW_STEPS, "label_smoothing_factor": 0.1, "smoothing_prior": "unigram"}
    given = tiny.trainer(tmp_path, tiny.model("t5"), rows, **settings)
    built = tiny.trainer(tmp_path, None, rows, model_init=lambda: tiny.model("t5"), **settings)
    built.evaluate(rows)
    assert given.train().training_loss == pytest.approx(built.train().training_loss)
    torch.testing.assert_close(given.model.state_dict(), built.model.state_dict())


def test_compute_loss_called_directly(tmp_path):
    model, rows = tiny.model("gpt2"), tiny.rows("gpt2")
    trainer = tiny.trainer(tmp_path, model, label_smoothing_factor=0.1)
    loss, outputs = trainer.compute_loss(model, trainer.data_collator(rows), return_outputs=True)
    assert loss.item() == pytest.approx(dense_loss(*tiny.logits_and_targets(model, rows), 0.1).item(), rel=1e-5)
    assert outputs.logits.shape[1] == max(len(row["labels"]) for row in rows)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"smoothing_schedule": "linear"}, [0, 0.1, 0.2, 0.3, 0.4]),
        (
            {"smoothing_schedule": "linear", "smoothing_start": 0.8, "smoothing_ramp_steps": 2},
            [0.8, 0.6, 0.4, 0.4, 0.4],
        ),
        ({"smoothing_schedule": "cosine", "smoothing_ramp_steps": 0.6}, [0, 0.1, 0.3, 0.4, 0.4]),
    ],
)
def test_schedule(tmp_path, schedule, expected):
    model, rows = tiny.model("t5"), tiny.rows("t5")
    trainer = tiny.trainer(
        tmp_path, model, rows, label_smoothing_factor=0.4, max_steps=5, logging_steps=1, learning_rate=0, **schedule
    )
    trainer.train()
    logs, pair = trainer.state.log_history[:5], tiny.logits_and_targets(model, rows)
    assert [log["smoothing"] for log in logs] == pytest.approx(expected)
    assert [log["loss"] for log in logs] == pytest.approx(
        [dense_loss(*pair, each).item() for each in expected], rel=1e-5
    )


def test_logged_nll_covers_the_same_steps_as_the_loss(tmp_path, caplog):
    settings = {"logging_steps": 3, "gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    trainer = tiny.trainer(
        tmp_path, tiny.model("gpt2"), tiny.rows("gpt2", 16), tiny.rows("gpt2"), **FEW_STEPS, **settings
    )
    trainer.train()
    logs = [log for log in trainer.state.log_history if "loss" in log]
    assert len(logs) == 2
    assert [log["nll"] for log in logs] == pytest.approx([log["loss"] for log in logs], rel=1e-5)
    assert caplog.text.count("Using the fused loss") == 1


@pytest.mark.parametrize("arguments", [CalibArguments, TrainingArguments])
@pytest.mark.parametrize(
    ("metric", "greater"),
    [
        ("nll", False),
        ("eval_perplexity", False),
        ("ece", False),
        ("news_brier", False),
        ("loss", False),
        ("accuracy", True),
    ],
)
def test_metrics_know_their_direction(tmp_path, arguments, metric, greater):
    trainer = tiny.trainer(tmp_path, tiny.model("t5"), arguments=arguments, metric_for_best_model=metric)
    assert trainer.args.greater_is_better is greater


@pytest.mark.parametrize(("word", "value"), [("auto", "auto"), ("True", True), ("false", False)])
def test_fused_loss_as_a_flag(word, value):
    assert HfArgumentParser(CalibArguments).parse_args_into_dataclasses(["--fused_loss", word])[0].fused_loss == value


def prior_of(tmp_path, model, rows, **settings):
    trainer = tiny.trainer(
        tmp_path, model, rows, smoothing_prior="unigram", prior_pseudo_count=0, max_steps=1, **settings
    )
    trainer.train()
    return {token: share for token, share in enumerate(trainer.prior.tolist()) if share}


def test_unigram_prior_of_a_stream_counts_a_stated_prefix(tmp_path, caplog):
    rows = datasets.Dataset.from_list([{"input_ids": [9, token, tiny.EOS]} for token in (4, 4, 5, 6)])
    prior = prior_of(
        tmp_path,
        tiny.model("gpt2"),
        rows.to_iterable_dataset(),
        prior_max_stream_rows=3,
        processing_class=tiny.tokenizer("</s>"),
    )
    assert prior == pytest.approx({tiny.EOS: 3 / 6, 4: 2 / 6, 5: 1 / 6})
    assert "first 3 rows" in caplog.text


@pytest.mark.parametrize("collator", [None, DataCollatorForLanguageModeling(tiny.tokenizer())])
def test_unigram_prior_of_a_masked_lm_counts_what_can_be_masked(tmp_path, collator):
    rows = [{"input_ids": [4, 4, 5, 6, tiny.EOS]}] * 3
    assert prior_of(tmp_path, tiny.model("bert"), rows, data_collator=collator) == pytest.approx(
        {4: 0.5, 5: 0.25, 6: 0.25}
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"label_smoothing_factor": -0.1}, r"label_smoothing_factor is -0.1, but must lie in \[0, 1\]"),
        ({"label_smoothing_factor": 1.5, "arguments": TrainingArguments}, r"must lie in \[0, 1\]"),
        ({"smoothing_prior": "bigram"}, "Choose from uniform, unigram"),
        ({"fused_loss": "maybe"}, "Choose from auto"),
        ({"prior_exponent": math.nan}, "prior_exponent"),
        ({"smoothing_start": 0.1}, "need smoothing_schedule"),
        ({"prior": torch.ones(5)}, f"length 5, but the model has {tiny.CLASSES}"),
        ({"prior": -torch.ones(tiny.CLASSES)}, "negative"),
        ({"prior": torch.ones(tiny.CLASSES) / 0}, "not finite"),
        ({"prior": torch.ones(tiny.CLASSES), "smoothing_prior": "unigram"}, "Keep one"),
        ({"compute_loss_func": print, "label_smoothing_factor": 0.1}, "compute_loss_func"),
        ({"train": []}, "train_dataset is empty"),
        ({"evaluate": []}, "eval_dataset: The dataset is empty"),
        ({"train": [{"text": "a b"}], "remove_unused_columns": False}, r"no input_ids, only \['text'\]"),
        ({"train": [{"input_ids": [4, 5]}], "label_smoothing_factor": 0.1}, "no tensor named labels"),
    ],
)
def test_bad_input_stops_before_training(tmp_path, settings, message):
    model = tiny.model("t5")
    with pytest.raises(ValueError, match=message):
        tiny.trainer(tmp_path, model, **{"train": tiny.rows("t5"), **settings}).train()
    torch.testing.assert_close(model.state_dict(), tiny.model("t5").state_dict())


@pytest.mark.parametrize("label", [-1, tiny.CLASSES])
@pytest.mark.parametrize("row", [0, 30])
@pytest.mark.parametrize("where", ["train", "evaluate"])
@pytest.mark.parametrize("family", ["t5", "gpt2"])
def test_a_label_outside_the_vocabulary_stops_before_training(tmp_path, family, where, row, label):
    model, sets = tiny.model(family), {"train": tiny.rows(family, 31), "evaluate": tiny.rows(family, 31)}
    sets[where][row]["labels"][1] = label
    sets = {name: datasets.Dataset.from_list(rows) for name, rows in sets.items()}
    with pytest.raises(ValueError, match=f"Label {label} is outside"):
        tiny.trainer(tmp_path, model, **sets, per_device_train_batch_size=1).train()
    torch.testing.assert_close(model.state_dict(), tiny.model(family).state_dict())


def test_a_bad_label_in_a_stream_is_named_when_it_comes(tmp_path):
    rows = tiny.rows("t5", 20)
    rows[15]["labels"][0] = -1
    stream = datasets.Dataset.from_list(rows).to_iterable_dataset()
    with pytest.raises(ValueError, match="Label -1 is outside"):
        tiny.trainer(tmp_path, tiny.model("t5"), stream, max_steps=3).train()


def test_separate_copies_are_caught(tmp_path, monkeypatch):
    args = CalibArguments(str(tmp_path))
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match=r"separate copy.*--use_cpu"):
        CalibTrainer(tiny.model("t5"), args)


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        ("MultipleChoice", {"input_ids": [[4, 5, 1], [6, 1, 0]], "attention_mask": [[1, 1, 1], [1, 1, 0]], "label": 1}),
        (
            "QuestionAnswering",
            {"input_ids": [4, 5, 1, 0], "attention_mask": [1, 1, 1, 0], "start_positions": 0, "end_positions": 1},
        ),
    ],
)
def test_other_tasks_get_the_stock_loss_under_the_default_collator(tmp_path, kind, row):
    stock, ours = (
        tiny.trainer(tmp_path, tiny.model("bert", kind), kind=each).evaluate([row] * 3)
        for each in (Trainer, CalibTrainer)
    )
    assert ours["eval_loss"] == pytest.approx(stock["eval_loss"], rel=1e-5)
