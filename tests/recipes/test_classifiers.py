import json
import re
import runpy

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from hf_calib.recipes.study import SHIPPED
from PIL import Image
from safetensors.torch import load_file
from sklearn import metrics as sk
from transformers import pipeline

from hf_calib import cli
from hf_calib.data.images import ImageCollator, ProcessedImages
from hf_calib.io.images import open_image
from hf_calib.tasks import image_data as images
from hf_calib.tasks.image_data import read_image_splits
from hf_calib.tasks.options import ImageOptions
from hf_calib.vision.pixels import PixelFormat
from tests import tiny
from tests.launching import on_two_ranks

COLOURS = {"blue": (30, 30, 200), "green": (30, 200, 30), "red": (200, 30, 30)}
SIZES = "--hidden_size 16 --num_layers 1"
SMALL = (
    f"{SIZES} --max_steps 30 --learning_rate 0.01 --per_device_train_batch_size 8 --eval_strategy no --save_strategy no"
)


@pytest.fixture
def photos(tmp_path):
    generator = np.random.default_rng(0)
    for split, names in (("train", COLOURS), ("test", ["green", "red"])):
        for name in names:
            (folder := tmp_path / split / name).mkdir(parents=True)
            for number, (mode, suffix) in enumerate(
                [("RGB", "png"), ("RGBA", "PNG"), ("P", "gif"), ("CMYK", "jpg"), ("L", "bmp"), ("RGB", "webp")]
            ):
                pixels = np.clip(COLOURS[name] + generator.normal(0, 20, (12 + number, 16, 3)), 0, 255).astype(np.uint8)
                Image.fromarray(pixels).convert(mode).save(folder / f"{number}.{suffix}")
            for stray in ("Thumbs.db", "notes.txt", "._0.png"):
                (folder / stray).write_text("no image")
    return tmp_path


def run(folder, recipe, text, out="out"):
    cli.main([recipe, *f"--output_dir {folder / out} --disable_tqdm --use_cpu {text}".split()])
    return json.loads((folder / out / "all_results.json").read_text())


def data(photos):
    return f"--train_file {photos / 'train'} --test_file {photos / 'test'} {SMALL}"


def test_the_saved_model_gives_the_same_probabilities_in_a_pipeline(photos, monkeypatch):
    results = run(photos, "classify-images", f"{data(photos)} --head_temperature auto --macs")
    rows = pd.read_parquet(photos / "out" / "test_predictions.parquet")
    assert rows.label.tolist() == [1] * 6 + [2] * 6
    assert results["test_accuracy"] >= 10 / 12
    classify = pipeline("image-classification", str(photos / "out"))
    for name, logits in zip(rows.input, rows.logits, strict=True):
        scores = {each["label"]: each["score"] for each in classify(str(photos / name))}
        assert [scores[colour] for colour in COLOURS] == pytest.approx(np.exp(logits), abs=1e-5)
    monkeypatch.chdir(photos / "out")
    exec(re.search("```python\n(.*?)```", (photos / "out" / "README.md").read_text("utf-8"), re.DOTALL)[1], {})


def test_exif_rotation_and_a_broken_image(photos):
    image, exif = Image.new("RGB", (4, 2)), Image.Exif()
    exif[0x0112] = 6
    image.save(photos / "turned.jpg", exif=exif)
    assert open_image({"bytes": None, "path": photos / "turned.jpg"}, "").size == (2, 4)
    (photos / "test" / "red" / "cut.png").write_bytes((photos / "test" / "red" / "0.png").read_bytes()[:80])
    with pytest.raises(SystemExit, match=r"test/red/cut.png is missing or broken"):
        run(photos, "classify-images", data(photos))


def test_a_pretrained_backbone_stays_frozen_under_a_new_head(photos):
    base = tiny.classifier("resnet", names="xyz")
    for part in (base, tiny.image_processor(16)):
        part.save_pretrained(photos / "base")
    (photos / "groups.csv").write_text("Group;Class\nwarm;red\ncool;Green\ncool;blue\n")
    prior = f"--label_smoothing_factor 0.1 --hierarchy_prior {photos / 'groups.csv'}"
    run(
        photos,
        "classify-images",
        f"{data(photos).replace(SIZES, '')} --model_name_or_path {photos / 'base'} --freeze_backbone "
        f"--head_temperature 2 {prior}",
    )
    saved = type(base).from_pretrained(photos / "out")
    assert list(saved.config.id2label.values()) == list(COLOURS)
    assert all(value.equal(base.base_model.state_dict()[name]) for name, value in saved.base_model.state_dict().items())
    assert tiny.stored_prior(photos / "out")[0].tolist() == pytest.approx([0, 2 / 3, 1 / 3])


def test_a_head_on_kept_features_gives_the_probabilities_of_backbone_and_head(photos):
    backbone, processor = tiny.classifier("resnet").base_model.eval(), tiny.image_processor(16)
    for part in (backbone, processor):
        part.save_pretrained(photos / "base")
    flags = (
        f"--train_file {photos / 'train'} --test_file {photos / 'test'} --model_name_or_path {photos / 'base'} "
        f"--feature_dir {photos / 'kept'} --head_temperature 2 --max_steps 5 --save_strategy no --use_cpu"
    )
    main = runpy.run_path(str(SHIPPED / "frozen_head.py"))["main"]
    for out in ("first", "second"):
        main([*flags.split(), "--output_dir", str(photos / out)])
    rows, again = (pd.read_parquet(photos / out / "test_predictions.parquet") for out in ("first", "second"))
    assert np.array_equal(np.stack(rows.logits), np.stack(again.logits))
    pixels = processor([Image.open(photos / name).convert("RGB") for name in rows.input], return_tensors="pt")
    head = load_file(photos / "first" / "model.safetensors")
    logits = backbone(**pixels).pooler_output.flatten(1) @ head["classifier.weight"].T + head["classifier.bias"]
    assert np.exp(np.stack(rows.logits)) == pytest.approx(logits.softmax(1).detach().numpy(), abs=1e-5)


@pytest.mark.draws
def test_distillation_robustness_and_the_teacher_alone(photos, capsys):
    teacher = run(photos, "classify-images", f"{data(photos)} --macs", "teacher")
    given = f"{data(photos)} --teacher_name_or_path {photos / 'teacher'}"
    alone = run(photos, "distill", f"{given} --do_train false", "alone")
    results = run(photos, "distill", f"{given} --corruptions --max_corruption_samples 2")
    assert results["teacher_nll"] == pytest.approx(teacher["test_nll"], rel=1e-4)
    assert results["teacher_nonlinearity"] == pytest.approx(alone["teacher_nonlinearity"], rel=1e-4)
    assert results["linearity_gain"] == pytest.approx(results["teacher_nonlinearity"] - results["student_nonlinearity"])
    cells = json.loads((photos / "out" / "robustness.json").read_text())["models"]["student"]["by_corruption"]
    assert np.shape([each["nll"] for each in cells.values()]) == (19, 5)
    assert "Under corruptions" in (photos / "out" / "report.html").read_text("utf-8")

    (photos / "official").mkdir()
    np.save(photos / "official" / "labels.npy", np.tile([0, 1, 2], 5))
    colours = np.array([list(COLOURS.values())] * 4 + [[COLOURS["red"]] * 3], np.uint8).reshape(15, 1, 1, 3)
    np.save(photos / "official" / "gaussian_noise.npy", np.tile(colours, (1, 32, 32, 1)))
    capsys.readouterr()
    cli.main(["robustness", str(photos / "teacher"), "--corruptions_dir", str(photos / "official"), "--json"])
    found = json.loads(capsys.readouterr().out)
    assert found["models"]["model"]["by_corruption"]["gaussian_noise"]["accuracy"] == [1, 1, 1, 1, 1 / 3]
    assert found["families_seen_in_training"] == ["noise", "blur"]


@pytest.mark.slow
def test_images_on_two_ranks(photos):
    from hf_calib.recipes import distill

    done = on_two_ranks(
        distill.__file__,
        *(
            f"--output_dir {photos / 'out'} --use_cpu --disable_tqdm {SMALL} --max_steps 3 --head_temperature auto"
        ).split(),
    )
    assert done.stdout.count("Saved in") == 1
    assert len(pd.read_parquet(photos / "out" / "test_predictions.parquet")) == 360


def test_text_with_two_classes_gets_a_threshold(tmp_path, saved_model, caplog):
    generator = np.random.default_rng(0)
    for split, count in (("train", 300), ("test", 80)):
        labels = np.sort(generator.random(count) < 0.3)
        texts = ["\n".join(generator.choice(list("abcd" if label else "cdef"), 3)) for label in labels]
        pd.DataFrame({"Text": texts, "category": np.where(labels, "Spam", "ham")}).to_csv(tmp_path / f"{split}.csv")
    files = f"--train_file {tmp_path / 'train.csv'} --test_file {tmp_path / 'test.csv'}"
    results = run(
        tmp_path,
        "classify-text",
        f"{files} --model_name_or_path {saved_model('bert')} --learning_rate 0.01 --max_tokens_per_batch 100 "
        "--min_recall 0.99 --guaranteed false",
    )
    validation, test = (
        pd.read_parquet(tmp_path / "out" / f"{split}_predictions.parquet") for split in ("validation", "test")
    )
    said = [np.exp(np.stack(each.logits))[:, 1] >= results["threshold"] - 1e-7 for each in (validation, test)]
    assert sk.recall_score(validation.label, said[0]) == 1
    assert results["test_f1"] == pytest.approx(sk.f1_score(test.label, said[1]))
    assert results["test_accuracy"] > 0.8
    assert json.loads((tmp_path / "out" / "calibration.json").read_text())["threshold"] == results["threshold"]
    assert "Leakage" in caplog.text


def test_declared_classes_a_stored_threshold_and_a_late_refusal(tmp_path, saved_model, capsys):
    features = datasets.Features(
        {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["wrong", "right"])}
    )
    rows = {"text": ["a b", "c d", "a d", "b c", "a c"] * 12, "label": [0, 1, 1] * 20}
    datasets.Dataset.from_dict(rows, features).to_parquet(path := tmp_path / "rows.parquet")
    given = (
        f"--train_file {path} --validation_file {path} --test_file {path} --model_name_or_path "
        f"{saved_model('bert')} --max_steps 2"
    )
    results = run(tmp_path, "classify-text", f"{given} --costs 9 1")
    assert json.loads((tmp_path / "out" / "config.json").read_text())["id2label"] == {"0": "wrong", "1": "right"}
    with pytest.raises(SystemExit, match="3 values"):
        run(tmp_path, "classify-text", f"{given} --overwrite_output_dir --class_weights 1,2,3")
    capsys.readouterr()
    cli.main(["report", str(tmp_path / "out"), "--json"])
    assert json.loads(capsys.readouterr().out)["metrics"]["recall"]["value"] == results["test_recall"] < 1


@pytest.mark.parametrize("family", ["ViT", "EfficientNet", "MobileViT", "ConvNext"])
def test_training_images_get_the_processors_pixels(photos, family):
    processor, (rows, _) = (
        getattr(transformers, f"{family}ImageProcessorPil")(),
        images.read_images(photos / "test", []),
    )
    collate = ImageCollator(PixelFormat.of(processor), sends_bytes=False)
    training, test = (
        collate([ProcessedImages(rows.select([0]), np.zeros(1), processor, mode)[0]]) for mode in (True, False)
    )
    torch.testing.assert_close(training, test, atol=1e-4, rtol=1e-4)


def test_a_folder_of_splits_is_not_taken_for_classes(photos):
    found, names = read_image_splits(ImageOptions(train_file=str(photos)))
    assert (names, len(found["test"])) == (list(COLOURS), 12)
