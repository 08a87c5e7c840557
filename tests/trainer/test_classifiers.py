"""Each term of the objective against plain PyTorch in float64, and the head with a temperature."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from scipy.ndimage import gaussian_filter

from hf_calib import analytic_temperature, cumulative_spectral_gradient
from hf_calib.data.images import ImageCollator
from hf_calib.vision.augmentation import Augmentation
from hf_calib.vision.pixels import PixelFormat
from tests import tiny
from tests.oracles import dense_loss

K = 4


def expected_kl(log_p, log_q):
    return F.kl_div(log_q, log_p, log_target=True, reduction="batchmean")


def check(folder, loss_of, rows=None, **settings):
    """`loss_of(model, images, labels, seen)` is the oracle; `seen` are the images that the model got in the step."""
    model, rows, seen = tiny.classifier("vit"), rows or tiny.images(), []
    exact = copy.deepcopy(model).double()
    model.register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(kwargs["pixel_values"].double()), with_kwargs=True
    )
    trainer, found = tiny.trained_gradients(
        folder, model, rows, processing_class=tiny.image_processor(), train_sampling_strategy="sequential", **settings
    )
    images, labels = (torch.stack([torch.as_tensor(row[name]) for row in rows]) for name in ("pixel_values", "labels"))
    loss = loss_of(lambda pixels: exact(pixels).logits, images.double(), labels, seen[-1])
    tiny.assert_same_gradients(found, tiny.expected_gradients(exact, loss))
    assert trainer.state.log_history[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    return trainer


ACCUMULATED = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3}


@pytest.mark.parametrize("weights", ["1,2,0.5,4", "balanced"])
def test_class_weights_scale_a_row_by_its_true_class(tmp_path, weights):
    values = torch.tensor([1, 2, 0.5, 4] if weights != "balanced" else [1 / 3, 1 / 2, 1 / 2, 1]).double()
    check(
        tmp_path,
        lambda f, x, y, _: (
            F.cross_entropy(f(x), y, label_smoothing=0.1, reduction="none") @ values[y] / values[y].sum()
        ),
        class_weights=weights,
        label_smoothing_factor=0.1,
        **ACCUMULATED,
    )


def test_class_frequency_and_matrix_priors(tmp_path):
    counts, matrix = torch.tensor([3, 2, 2, 1]) + 0.1, torch.rand(K, K).double()
    check(
        tmp_path,
        lambda f, x, y, _: dense_loss(f(x), y, 0.2, counts),
        smoothing_prior="class_frequency",
        label_smoothing_factor=0.2,
    )

    def toward_rows(f, x, y, _):
        return F.cross_entropy(f(x), 0.8 * F.one_hot(y, K) + 0.2 * F.normalize(matrix, p=1)[y])

    trainer = check(tmp_path, toward_rows, prior=matrix, label_smoothing_factor=0.2, learning_rate=0, **ACCUMULATED)
    assert trainer.evaluate(tiny.images())["eval_loss"] == pytest.approx(trainer.state.log_history[0]["loss"], rel=1e-5)


def test_focal_loss_and_confidence_penalty(tmp_path):
    def loss_of(f, x, y, _):
        p = f(x).softmax(1)[range(len(y)), y]
        return (-((1 - p) ** 2) * p.log()).mean() - 0.3 * torch.distributions.Categorical(logits=f(x)).entropy().mean()

    check(tmp_path, loss_of, focal_gamma=2, confidence_penalty=0.3, **ACCUMULATED)


def test_soft_labels_stay_a_softmax(tmp_path):
    rows = [{**row, "labels": torch.randn(K).softmax(0)} for row in tiny.images()]
    trainer = check(
        tmp_path,
        lambda f, x, y, _: F.cross_entropy(f(x), y.double(), label_smoothing=0.1),
        rows,
        label_smoothing_factor=0.1,
    )
    assert trainer.evaluate(rows)["eval_tokens"] == 8
    assert trainer.model.config.problem_type is None


def mixing_of(images, seen):
    """The matrix that mixed the images, found from what the model saw."""
    shares = torch.linalg.lstsq(images.flatten(1).T, seen.flatten(1).T).solution.T
    assert ((shares > 1e-5).sum(1) <= 2).all()
    assert (shares.diag() < 0.999).sum() >= 4
    torch.testing.assert_close(shares.sum(1), torch.ones(len(images)).double(), atol=1e-5, rtol=0)
    return shares


def test_macs_under_mixup(tmp_path):
    def loss_of(f, x, y, seen):
        mixed, noisy = seen.chunk(2)
        labels, z = mixing_of(x, mixed) @ F.one_hot(y, K).double(), f(mixed)
        blurred = gaussian_filter(mixed.numpy(), 0.8, mode="mirror", radius=3, axes=(2, 3))
        assert (noisy.numpy() - blurred).std() == pytest.approx(0.02 / 0.5, rel=0.1)
        hinges = torch.stack(
            [(1.5 - z[:, k] + z[:, np.arange(K) != k].amax(1)).clamp_min(0) ** 2 for k in range(K)], dim=1
        )
        return (
            F.cross_entropy(z, labels)
            + 0.2 * (labels * hinges).sum(1).mean()
            + 0.7 * expected_kl(z.log_softmax(1), f(noisy).log_softmax(1))
        )

    strengths = {
        "margin_weight": 0.2,
        "consistency_weight": 0.7,
        "macs_margin": 1.5,
        "macs_noise_std": 0.02,
        "macs_blur_sigma": 0.8,
    }
    trainer = check(tmp_path, loss_of, macs=True, mixup_alpha=1.0, **strengths)
    assert {"nll", "label_loss", "margin_loss", "consistency_loss"} < trainer.state.log_history[0].keys()


@pytest.mark.parametrize("family", ["convnext", "resnet"])
def test_distillation_under_mixup(tmp_path, family):
    teacher, processor = (
        tiny.classifier(family, names="dbca"),
        tiny.image_processor(16, mean=[0.4, 0.5, 0.6], std=[0.2, 0.3, 0.4]),
    )
    exact, before = copy.deepcopy(teacher).double().eval(), copy.deepcopy(teacher.state_dict())

    def loss_of(f, x, y, seen):
        pixels = F.interpolate(0.5 * seen + 0.5, 16, mode="bilinear")
        said = exact(
            (pixels - torch.tensor(processor.image_mean)[:, None, None])
            / torch.tensor(processor.image_std)[:, None, None]
        ).logits.detach()
        labels = mixing_of(x, seen) @ F.one_hot(y, K).double()
        divergence = expected_kl((said[:, [3, 1, 2, 0]] / 3).log_softmax(1), (f(seen) / 3).log_softmax(1))
        return 0.3 * F.cross_entropy(f(seen), labels, label_smoothing=0.1) + 0.7 * 9 * divergence

    settings = {
        "distill_weight": 0.7,
        "distill_temperature": 3,
        "mixup_alpha": 1.0,
        "label_smoothing_factor": 0.1,
        "save_strategy": "steps",
    }
    trainer = check(tmp_path, loss_of, teacher=teacher, teacher_processing_class=processor, **settings)
    torch.testing.assert_close(teacher.state_dict(), before)
    assert len(load_file(tmp_path / "checkpoint-1" / "model.safetensors")) == len(trainer.model.state_dict())


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("student", "teacher"), [("gpt2", "gemma2"), ("gemma2", "llama"), ("t5", "bart"), ("esm", "bert")]
)
def test_token_models_distil(tmp_path, monkeypatch, student, teacher, fused):
    monkeypatch.setattr("hf_calib.losses.head._SMALLEST_BUDGET_BYTES", 8000)
    monkeypatch.setattr("hf_calib.losses.head._CPU_BLOCK_CLASSES", 12)
    model, teacher, rows = tiny.model(student), tiny.model(teacher), tiny.rows(student)
    (logits, targets), said = tiny.logits_and_targets(model, rows), tiny.logits_and_targets(teacher, rows)[0].detach()
    real = targets != -100
    loss = 0.2 * dense_loss(logits, targets, 0.1) + 0.8 * 4 * expected_kl(
        *((each[real].double() / 2).log_softmax(1) for each in (said, logits))
    )
    expected = tiny.expected_gradients(model, loss)
    trainer, found = tiny.trained_gradients(
        tmp_path, model, rows, teacher=teacher, label_smoothing_factor=0.1, fused_loss=fused, **ACCUMULATED
    )
    tiny.assert_same_gradients(found, expected)
    assert trainer.state.log_history[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_text_and_token_classifiers(tmp_path):
    model, teacher = (tiny.model(family, "SequenceClassification", num_labels=3) for family in ("bert", "llama"))
    rows = [{"input_ids": row["input_ids"], "labels": number % 3} for number, row in enumerate(tiny.rows("gpt2"))]
    logits, said = (
        torch.cat([each(torch.tensor([row["input_ids"]])).logits for row in rows]) for each in (model, teacher)
    )
    expected = tiny.expected_gradients(
        model, 4 * expected_kl((said.detach() / 2).log_softmax(1), (logits / 2).log_softmax(1))
    )
    tiny.assert_same_gradients(
        tiny.trained_gradients(tmp_path, model, rows, teacher=teacher, distill_weight=1)[1], expected
    )
    model = tiny.model("bert", "TokenClassification", num_labels=3)
    rows = [{**row, "labels": [-100] + [token % 3 for token in row["input_ids"][1:]]} for row in rows]
    weights = torch.tensor([1.0, 2.0, 3.0])
    expected = tiny.expected_gradients(model, F.cross_entropy(*tiny.logits_and_targets(model, rows), weights))
    tiny.assert_same_gradients(
        tiny.trained_gradients(tmp_path, model, rows, class_weights=weights, **ACCUMULATED)[1], expected
    )


def head_run(folder, family="vit", rows=9, **settings):
    defaults = {
        "head_temperature": 3.0,
        "max_steps": 6,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.01,
        "processing_class": tiny.image_processor(32),
    }
    return tiny.trainer(
        folder, tiny.classifier(family, size=32), tiny.images(rows, 32), tiny.images(rows, 32), **defaults | settings
    )


def test_the_head_trains_as_batch_norm_and_a_temperature(tmp_path):
    model, rows = tiny.classifier("vit"), tiny.images()
    model.classifier.weight.data *= 0.1  # A head that knows nothing, whose logits are not kept.
    exact = copy.deepcopy(model).double()
    exact.classifier = torch.nn.Sequential(torch.nn.BatchNorm1d(16).double(), exact.classifier)
    images, labels = torch.stack([row["pixel_values"] for row in rows]), torch.tensor([row["labels"] for row in rows])
    features = exact.vit(images.double()).last_hidden_state[:, 0].detach()
    exact.classifier[0].running_mean, exact.classifier[0].running_var = features.mean(0), features.var(0)
    expected = tiny.expected_gradients(exact.train(), F.cross_entropy(exact(images.double()).logits / 4, labels))
    expected = {
        name.replace("classifier.0", "classifier.norm").replace("classifier.1", "classifier"): each
        for name, each in expected.items()
    }
    _, found = tiny.trained_gradients(
        tmp_path, model, rows, head_temperature="sqrt", learning_rate=0, processing_class=None
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(model.eval()(images).logits, (exact.eval()(images.double()).logits / 4).float())


@pytest.mark.parametrize("family", ["vit", "deit", "swin", "convnext", "resnet", "dinov2"])
def test_checkpoints_load_in_stock_transformers_and_resume_exactly(tmp_path, family):
    """Nine rows in batches of four end each epoch with a batch of one."""
    settings = {
        "save_strategy": "steps",
        "save_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "mixup_alpha": 1.0,
        "macs": family == "vit",
    }
    trainer = head_run(tmp_path, family, **settings)
    trainer.train()
    stock, info = transformers.AutoModelForImageClassification.from_pretrained(
        tmp_path / "checkpoint-4", output_loading_info=True
    )
    assert not any(info.values())
    images, labels = (
        torch.stack([row["pixel_values"] for row in tiny.images(9, 32)]),
        torch.tensor([row["labels"] for row in tiny.images(9, 32)]),
    )
    at_step_4 = next(log["eval_nll"] for log in trainer.state.log_history if log["step"] == 4 and "eval_nll" in log)
    assert F.cross_entropy(stock(images).logits, labels).item() == pytest.approx(at_step_4, rel=1e-4)
    resumed = head_run(tmp_path / "again", family, **settings)
    resumed.train(tmp_path / "checkpoint-4")
    torch.testing.assert_close(resumed.model.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)
    assert resumed.model.state_dict().keys() == stock.state_dict().keys()


def test_the_best_head_is_restored(tmp_path):
    settings = {
        "save_strategy": "steps",
        "save_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "load_best_model_at_end": True,
    }
    trainer = head_run(tmp_path, metric_for_best_model="loss", greater_is_better=True, **settings)
    trainer.train()
    assert trainer.state.best_global_step < 6
    assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.state.best_metric, rel=1e-5)


@pytest.mark.parametrize("features", ["pixels", "model"])
def test_the_analytic_temperature_reads_the_heads_width(tmp_path, caplog, features):
    trainer = head_run(tmp_path, "dinov2", 40, head_temperature="auto", csg_features=features, max_steps=1)
    trainer.train()
    csg = float(caplog.text.split("CSG of ")[1].split()[0])
    assert trainer.head_temperature == pytest.approx(analytic_temperature(32, num_classes=K, csg=csg), abs=0.01)


def test_csg_is_of_the_images_and_not_of_their_crops_and_flips(tmp_path):
    labels, generator = torch.arange(80) % K, torch.Generator().manual_seed(0)
    patterns = torch.rand(K, 3, 8, 8, generator=generator)
    pixels = (25 * patterns[labels] + 230 * torch.rand(80, 3, 8, 8, generator=generator)).byte()
    rows = [{"pixel_values": image, "labels": int(label)} for image, label in zip(pixels, labels, strict=True)]
    collator = ImageCollator(PixelFormat.of(tiny.image_processor()), Augmentation(1 / 8, flip=True))
    trainer = tiny.trainer(
        tmp_path, tiny.classifier("vit"), rows, data_collator=collator, head_temperature="auto", max_steps=1
    )
    trainer.train()
    csg = cumulative_spectral_gradient(collator.form.normalised(pixels / 255).flatten(1), labels)
    assert trainer.head_temperature == pytest.approx(analytic_temperature(16, num_classes=K, csg=csg))


@pytest.mark.parametrize("prior", [{"smoothing_prior": "class_frequency"}, {"prior": torch.ones(K)}])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_a_prior_without_smoothing_is_pointed_out(tmp_path, caplog, prior, smoothing):
    tiny.trainer(tmp_path, tiny.classifier("vit"), tiny.images(), label_smoothing_factor=smoothing, **prior)
    assert ("The prior does nothing" in caplog.text) == (smoothing == 0)


@pytest.mark.parametrize(
    ("build", "settings", "message"),
    [
        (
            lambda: transformers.DeiTForImageClassificationWithTeacher(tiny.classifier("deit").config),
            {"head_temperature": 2, "remove_unused_columns": False},
            "cannot be folded",
        ),
        (lambda: tiny.classifier("resnet"), {"head_temperature": 2, "head_norm": "layer"}, "LayerNorm does not fold"),
        (lambda: tiny.classifier("vit"), {"head_temperature": "hot"}, "positive number"),
        (lambda: tiny.classifier("vit"), {"class_weights": [1, 2]}, "2 values, but the model has 4"),
        (lambda: tiny.classifier("vit"), {"margin_weight": 1}, "unless macs is on"),
        (
            lambda: tiny.classifier("vit"),
            {"teacher": tiny.classifier("vit", names="abcx")},
            r"lacks \['d'\] and has besides \['x'\]",
        ),
    ],
)
def test_refusals(tmp_path, build, settings, message):
    with pytest.raises(ValueError, match=message):
        tiny.trainer(tmp_path, build(), tiny.images(), processing_class=tiny.image_processor(), **settings).train()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mixup_alpha": 1}, "for image classifiers"),
        ({"teacher": tiny.model("gpt2", vocab_size=40)}, "vocabulary has 32 tokens and the teacher's 40"),
    ],
)
def test_refusals_for_text(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        tiny.trainer(tmp_path, tiny.model("gpt2"), tiny.rows("gpt2"), **settings).train()
