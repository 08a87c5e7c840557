"""R-Drop, for each kind of objective, against stock models that see each row alone."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hf_calib.errors import InputError
from tests import tiny
from tests.oracles import dense_loss, two_way_divergence
from tests.trainer.graphs.runs import model_and_rows

SETTINGS = {"label_smoothing_factor": 0.1, "rdrop_weight": 2.5, "fast_cpu_kernels": False}


class KnownDropout(nn.Dropout):
    """The first half of a batch loses some features, and the second half others."""

    def forward(self, values):
        in_second_half = torch.arange(len(values)) >= len(values) / 2
        kept = (torch.arange(values.shape[-1]) + in_second_half[:, None]) % 3 > 0
        return values * kept.view(len(values), *[1] * (values.ndim - 2), -1) if self.training else values


def with_known_dropout(model):
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Dropout) and "att" not in name.lower():
            model.set_submodule(name, KnownDropout(0.3))
    return model.train()


def both_passes(model, rows):
    """Logits as `[2, targets, classes]`, and the labels."""
    all_logits, all_labels = [], []
    for row in rows:
        batch = {name: torch.stack([torch.as_tensor(value)] * 2) for name, value in row.items()}
        logits, labels = model(**batch).logits, batch["labels"][0]
        if logits.ndim == 2:
            logits, labels = logits[:, None], labels[None]
        elif model.can_generate() and not model.config.is_encoder_decoder:
            logits, labels = logits[:, :-1], labels[1:]
        all_logits.append(logits)
        all_labels.append(labels)
    return torch.cat(all_logits, dim=1), torch.cat(all_labels)


@pytest.mark.parametrize("fused", ["auto", False])
@pytest.mark.parametrize(
    "family", ["t5", "gpt2", "bert", "vit", "bert/TokenClassification", "bert/SequenceClassification"]
)
def test_the_gradient_matches_float64(tmp_path, family, fused):
    model, rows = model_and_rows(family)
    exact = copy.deepcopy(with_known_dropout(model)).double()
    logits, labels = both_passes(exact, rows)
    label_loss, between = sum(dense_loss(each, labels, 0.1) for each in logits) / 2, two_way_divergence(*logits, labels)
    expected = tiny.expected_gradients(exact, label_loss + 2.5 * between)

    batches = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3}
    extra = {"processing_class": tiny.image_processor()} if family == "vit" else {}
    trainer, found = tiny.trained_gradients(tmp_path, model, rows, fused_loss=fused, **SETTINGS, **batches, **extra)
    tiny.assert_same_gradients(found, expected)
    log = trainer.state.log_history[0]
    assert (log["label_loss"], log["rdrop_loss"]) == pytest.approx((label_loss.item(), between.item()), rel=1e-3)
    assert between > 0 and trainer.record.objective["rdrop_weight"] == 2.5
    assert trainer.uses_fused_loss == (fused == "auto" and family in ("t5", "gpt2", "bert")) or "Token" in family


@pytest.mark.parametrize("fused", [True, False])
def test_with_a_teacher(tmp_path, fused):
    model, rows = model_and_rows("t5")
    exact, teacher = copy.deepcopy(with_known_dropout(model)).double(), tiny.model("t5", d_ff=8).eval()
    logits, labels = both_passes(exact, rows)
    taught = (tiny.logits_and_targets(teacher, rows)[0].detach().double() / 2).softmax(-1)
    passes = (
        0.2 * dense_loss(each, labels, 0.1)
        + 0.8 * 4 * F.kl_div((each / 2).log_softmax(-1), taught, reduction="batchmean")
        for each in logits
    )
    expected = tiny.expected_gradients(exact, sum(passes) / 2 + 2.5 * two_way_divergence(*logits, labels))
    settings = SETTINGS | {"teacher": teacher, "fused_loss": fused, "per_device_train_batch_size": 11}
    tiny.assert_same_gradients(tiny.trained_gradients(tmp_path, model, rows, **settings)[1], expected)


def test_with_several_labels_a_row(tmp_path):
    model, rows = model_and_rows("bert/SeveralLabels")
    exact = copy.deepcopy(with_known_dropout(model)).double()
    logits, labels = both_passes(exact, rows)
    as_classes = torch.stack([torch.zeros_like(logits), logits], -1).flatten(1, 2)
    labels = labels.flatten().long()
    loss = sum(dense_loss(each, labels, 0.1) for each in as_classes) / 2 + 2.5 * two_way_divergence(*as_classes, labels)
    expected = tiny.expected_gradients(exact, loss)
    found = tiny.trained_gradients(tmp_path, model, rows, per_device_train_batch_size=11, **SETTINGS)[1]
    tiny.assert_same_gradients(found, expected)


def test_evaluation_and_returned_outputs_are_of_one_pass(tmp_path):
    model, rows = model_and_rows("t5")
    trainer = tiny.trainer(tmp_path, with_known_dropout(model), rows, rows, **SETTINGS)
    expected = dense_loss(*tiny.logits_and_targets(model.eval(), rows), 0.1)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)
    _, outputs = trainer.compute_loss(model.train(), next(iter(trainer.get_train_dataloader())), return_outputs=True)
    assert len(outputs.logits) == 8


def test_a_model_without_dropout_is_refused(tmp_path):
    with pytest.raises(InputError, match="this model has no dropout"):
        tiny.trainer(tmp_path, tiny.model("marian"), tiny.rows("marian"), **SETTINGS).train()
