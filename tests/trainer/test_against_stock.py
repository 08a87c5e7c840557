"""Without smoothing, the trainer agrees with the stock one wherever that one is right."""

import random

import datasets
import numpy as np
import pytest
import torch
import transformers
from transformers import (
    DataCollatorForSeq2Seq,
    GenerationConfig,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainingArguments,
)

from hf_calib import CalibMixin, CalibTrainer
from tests import tiny


class OnPlainTrainer(CalibMixin, Trainer):
    pass


def passing_on(kind):
    class PassingOn(kind):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)

    return PassingOn


def without_padding_marks(values):
    """The stock trainer pads with -100 between batches and with the padding token within them."""
    return np.where(values == -100, tiny.PAD, values)


def assert_same(ours, stock):
    if isinstance(stock, tuple):
        for own, other in zip(ours, stock, strict=True):
            assert_same(own, other)
    else:
        np.testing.assert_allclose(without_padding_marks(ours), without_padding_marks(stock), atol=2e-5, strict=True)


@pytest.mark.parametrize("seed", range(40))
def test_predictions_have_the_stock_rows_order_shapes_and_values(tmp_path, seed):
    draw = random.Random(seed)
    family = draw.choice(["t5", "bart", "llama", "bert", "classifier", "flattened"])
    base = {"classifier": "bert", "flattened": "llama"}.get(family, family)
    rows, options = tiny.rows(base, draw.randint(5, 11), seed), {}
    settings = {"per_device_eval_batch_size": draw.randint(1, 4), "eval_accumulation_steps": draw.choice([None, 2])}
    collator = DataCollatorForSeq2Seq(tiny.tokenizer(), pad_to_multiple_of=draw.choice([None, 4]))
    if family == "classifier":
        rows, collator = [row | {"labels": draw.randrange(2)} for row in rows], None
    elif family == "flattened":
        rows, collator = [{"input_ids": row["input_ids"]} for row in rows], transformers.DataCollatorWithFlattening()
    elif family in ("t5", "bart") and draw.random() < 0.7:
        settings |= {"predict_with_generate": True, "generation_num_beams": draw.choice([None, 2])}
        options = draw.choice(
            [{"max_new_tokens": 5}, {"max_length": 30}, {"num_beams": 3, "num_return_sequences": 2, "max_length": 6}]
        )
        if draw.random() < 0.3:
            settings["generation_config"] = GenerationConfig(
                max_length=9, decoder_start_token_id=tiny.EOS, eos_token_id=tiny.EOS, pad_token_id=tiny.PAD
            )
            options = {}
    rows = datasets.Dataset.from_list(rows) if draw.random() < 0.5 else rows
    uses_init, overrides, seen, outputs = draw.random() < 0.3, draw.random() < 0.3, [], []
    kinds = (
        (CalibTrainer, Seq2SeqTrainer)
        if "predict_with_generate" in settings or draw.random() < 0.5
        else (OnPlainTrainer, Trainer)
    )

    def build():
        return tiny.model(base, "SequenceClassification" if family == "classifier" else None)

    for kind in kinds:
        trainer = tiny.trainer(
            tmp_path,
            None if uses_init else build(),
            evaluate={"one": rows, "two": rows},
            kind=passing_on(kind) if overrides else kind,
            arguments=Seq2SeqTrainingArguments,
            data_collator=collator,
            model_init=build if uses_init else None,
            compute_metrics=lambda output: seen.append(output) or {"rows": len(output.label_ids)},
            **settings,
        )
        output = trainer.predict(rows, **options)
        if kind is Seq2SeqTrainer:  # Given both sets at once, it would drop the options.
            metrics = {
                key: value
                for name in ("one", "two")
                for key, value in trainer.evaluate(name, None, f"eval_{name}", **options).items()
            }
        else:
            metrics = trainer.evaluate(**options)
        outputs.append((output, metrics))
    (ours, our_metrics), (stock, stock_metrics) = outputs
    for own, other in ((ours, stock), *zip(seen[:3], seen[3:], strict=True)):
        assert_same(own.predictions, other.predictions)
        assert_same(own.label_ids, other.label_ids)
    assert stock_metrics.keys() <= our_metrics.keys()
    assert our_metrics["eval_two_rows"] == stock_metrics["eval_two_rows"]
    if family == "classifier":
        # The stock loss is a mean of batch means.
        expected = torch.nn.functional.cross_entropy(torch.tensor(stock.predictions), torch.tensor(stock.label_ids))
        assert our_metrics["eval_one_loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("kind", [CalibTrainer, OnPlainTrainer, passing_on(CalibTrainer)])
def test_training_ends_with_the_stock_weights(tmp_path, kind):
    settings = {
        "arguments": TrainingArguments,
        "max_steps": 4,
        "learning_rate": 0.1,
        "optim": "sgd",
        "per_device_train_batch_size": 3,
    }
    settings |= {"train_sampling_strategy": "sequential", "data_collator": DataCollatorForSeq2Seq(tiny.tokenizer())}
    ours, stock = (
        tiny.trainer(tmp_path, tiny.model("t5"), tiny.rows("t5"), kind=each, **settings) for each in (kind, Trainer)
    )
    ours.train(), stock.train()
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict())


def test_scores_of_flattened_rows_come_row_by_row(tmp_path):
    rows = [{"input_ids": row["input_ids"]} for row in tiny.rows("llama", 7)]
    trainer = tiny.trainer(
        tmp_path,
        tiny.model("llama"),
        data_collator=transformers.DataCollatorWithFlattening(),
        per_device_eval_batch_size=3,
    )
    assert [row.label.tolist() for row in trainer.score_rows(rows).scores] == [row["input_ids"][1:] for row in rows]


def test_a_search_with_the_default_objective_picks_the_lowest_loss(tmp_path):
    import optuna

    rows = tiny.rows("t5")
    trainer = tiny.trainer(tmp_path, None, rows, rows, model_init=lambda: tiny.model("t5"), max_steps=8)
    rates = [0.0, 0.02, 0.002]
    best = trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_categorical("learning_rate", rates)},
        n_trials=3,
        sampler=optuna.samplers.GridSampler({"learning_rate": rates}),
    )
    alone = tiny.trainer(tmp_path, tiny.model("t5"), rows, rows, max_steps=8, learning_rate=0.02)
    alone.train()
    assert (best.hyperparameters, best.objective) == (
        {"learning_rate": 0.02},
        pytest.approx(alone.evaluate()["eval_loss"]),
    )
