"""Each family of image models learns from the whole image, and stock Transformers runs its export alike."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification, pipeline

import hf_calib
from hf_calib.cli import main
from hf_calib.errors import InputError
from hf_calib.modeling.resolution import at_size
from tests.image_models import COLOURS, FAMILIES, UNSUPPORTED, saved, wide_picture, write_pictures
from tests.shortcuts import slow_but_for

QUICK = "--use_cpu --disable_tqdm --eval_strategy no --save_strategy no --repair none"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    write_pictures(folder / "train", range(20))
    write_pictures(folder / "test", range(20, 26))
    return folder


@pytest.fixture
def train(wide, tmp_path):
    def run(flags="", family="vit", data=None):
        data = f"--train_file {data or wide / 'train'}" + f" --test_file {wide / 'test'}" * (data is None)
        start = f"--model_name_or_path {saved(family, tmp_path)}"
        main(f"vit {data} {start} --output_dir {tmp_path / 'run'} {QUICK} {flags}".split())
        return json.loads((tmp_path / "run" / "all_results.json").read_text())

    return run


def assert_the_export_is_exact(wide, tmp_path):
    stored = pd.read_parquet(tmp_path / "run" / "test_predictions.parquet")
    hf_calib.export(tmp_path / "run", tmp_path / "export")
    answers = pipeline("image-classification", str(tmp_path / "export"))([str(wide / name) for name in stored["input"]])
    assert [own[0]["score"] for own in answers] == pytest.approx(stored.confidence.tolist(), abs=2e-4)


@pytest.mark.parametrize("flags", slow_but_for(["", "--use_lora", "--freeze_backbone"], ""))
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gets_the_probe_the_temperature_and_an_exact_export(train, wide, tmp_path, family, flags):
    results = train(flags, family)
    assert results["test_accuracy"] >= results["test_baseline_accuracy"] - 0.06 > 0.8
    assert results["head_temperature"] >= 1
    assert_the_export_is_exact(wide, tmp_path)


@pytest.mark.parametrize("flags", slow_but_for(["", "--use_lora"], ""))
@pytest.mark.parametrize("family", slow_but_for(FAMILIES, "clip", "beit"))
def test_a_pretrained_model_gets_the_size_that_was_asked(train, wide, tmp_path, family, flags):
    assert train(f"--image_size 64 {flags}", family)["test_accuracy"] > 0.8
    assert_the_export_is_exact(wide, tmp_path)
    processor = AutoImageProcessor.from_pretrained(tmp_path / "export")
    assert processor(wide_picture("red", 0)).pixel_values[0].shape == (3, 64, 64)


def test_positions_are_interpolated_as_transformers_does_while_running(tmp_path):
    model, pixels = AutoModelForImageClassification.from_pretrained(saved("vit", tmp_path)), torch.randn(2, 3, 56, 56)
    torch.testing.assert_close(at_size(model, 56)(pixels).logits, model(pixels, interpolate_pos_encoding=True).logits)


@pytest.mark.parametrize("fault", UNSUPPORTED)
def test_other_models_are_refused_with_those_that_work(train, fault):
    with pytest.raises(SystemExit, match=rf"{fault}.*These work: ViT"):
        train(family=fault)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hidden_size 8", "nothing on a pretrained"),
        ("--lora_r 2", "without --use_lora"),
        ("--image_size 60", "multiple of the model's patches of 8"),
    ],
)
def test_no_flag_is_ignored(train, flags, message):
    with pytest.raises(SystemExit, match=message):
        train(flags)


def test_every_format_is_read_and_other_files_are_counted(train, tmp_path, caplog):
    folder = write_pictures(tmp_path / "mixed", range(12), ("jpg", "jfif", "avif", "webp", "tga"))
    (folder / "red" / "photo.heic").write_bytes(b"")
    train("--max_steps 1 --do_eval false", data=folder)
    assert "36 for training" in caplog.text and "skipped 1 files of a kind that is not read (.heic)" in caplog.text


@pytest.mark.parametrize(
    ("table", "column", "place", "cell"),
    [
        ("metadata.csv", "file_name", "batch{0}/{1}.png", "batch{0}/{1}.png"),
        ("train.csv", "image_id", "train_images/{1}.jpg", "{1}.jpg"),
        ("train.csv", "image", "train/{1}.jpg", "{1}"),
    ],
)
def test_a_table_names_the_classes_of_files_beside_it(train, tmp_path, table, column, place, cell):
    folder, labels, lines = tmp_path / "data", [*COLOURS] * 12, [f"{column},label"]
    for number, label in enumerate(labels):
        (path := folder / place.format(number % 2, number)).parent.mkdir(parents=True, exist_ok=True)
        wide_picture(label, number).save(path)
        lines.append(f"{cell.format(number % 2, number)},{label}")
    (folder / table).write_text("\n".join(lines))
    data = folder if table == "metadata.csv" else folder / table
    train("--max_steps 1", data=data)
    main(["predict", str(tmp_path / "run"), str(data), "--output", str(tmp_path / "out.csv")])
    assert pd.read_csv(tmp_path / "out.csv").prediction.tolist() == labels


def test_ten_bits_in_sixteen_are_scaled_by_the_data_and_stay_so(train, tmp_path):
    generator = np.random.default_rng(0)
    for label, mean in (("dim", 60), ("bright", 240), ("white", 900)):
        (tmp_path / "scans" / label).mkdir(parents=True)
        for number in range(15):
            values = generator.normal(mean, 15, (32, 32)).astype(np.uint16)
            Image.fromarray(values).save(tmp_path / "scans" / label / f"{number}.tif")
    assert train(data=tmp_path / "scans")["eval_accuracy"] > 0.8
    predictor = hf_calib.load(hf_calib.export(tmp_path / "run", tmp_path / "export").path)
    bright, same_in_bytes, deeper = predictor.predict(
        [np.full((32, 32), value, kind) for value, kind in ((240, np.uint16), (60, np.uint8), (4000, np.uint16))]
    )
    assert (bright["prediction"], bright["confidence"]) == ("bright", pytest.approx(same_in_bytes["confidence"]))
    assert deeper["prediction"] is None and "12 bits, and the model learned from 10" in str(deeper)


def test_arrays_and_tensors_are_images(train, tmp_path):
    train("--max_steps 1")
    predictor, images = hf_calib.load(tmp_path / "run"), [wide_picture(label, 50) for label in COLOURS]
    expected, batch = [row["confidence"] for row in predictor.predict(images)], np.stack(images)
    tensor = torch.from_numpy(batch).permute(0, 3, 1, 2) / 255
    for given in (batch, [*batch], tensor, [{"image": each} for each in tensor], batch[0], tensor[0]):
        found = [row["confidence"] for row in predictor.predict(given)]
        assert found == pytest.approx(expected[: 1 if getattr(given, "ndim", 4) == 3 else 3])
    with pytest.raises(InputError, match="before any normalising"):
        predictor.predict(F.normalize(tensor - 0.5))


@pytest.mark.draws
def test_the_examples_are_pictured_and_stay_local(train, tmp_path):
    train("--max_steps 1 --show_examples 3")
    picture = np.asarray(Image.open(tmp_path / "run" / "examples.png").convert("RGB")).astype(int)
    assert any((np.abs(picture - colour).max(2) < 30).sum() > 500 for colour in COLOURS.values())
    assert not (hf_calib.export(tmp_path / "run", tmp_path / "export").path / "examples.png").exists()
