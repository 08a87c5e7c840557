"""A recipe loses nothing, leaks nothing, and reads its files as they were meant."""

import json
import os
import shutil
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from safetensors.torch import load_file

from hf_calib.calibration.record import Record
from hf_calib.data.text import tokenise_text
from hf_calib.io.files import read_lines
from hf_calib.io.folder import RunFolder
from hf_calib.io.images import open_image
from tests import tiny
from tests.hub_server import TOKEN
from tests.launching import exit_code_of_fork

FIXTURES = Path(__file__).parents[1] / "fixtures"
QUICK = ["--use_cpu", "--disable_tqdm", "--max_steps", "2", "--save_strategy", "no", "--eval_strategy", "no"]


def stored(folder, name="calibration.json"):
    return json.loads((folder / name).read_text())


@pytest.mark.parametrize("earlier", ["this release", "the first release"])
def test_overwriting_removes_only_what_the_run_wrote(classify, tickets, tmp_path, earlier):
    folder = tmp_path / "run"
    if earlier == "this release":
        classify("--max_steps 2 --save_strategy steps --save_steps 2")
    else:
        shutil.copytree(FIXTURES / "release_1" / "translation", folder)
    pd.read_csv(tickets / "train.csv").to_parquet(folder / "my_predictions.parquet")
    own = [
        folder / "my_predictions.parquet",
        folder / "old_translations.txt",
        next(folder.glob("checkpoint-*")) / "notes",
    ]
    for path in own:
        path.touch()
    classify(f"--max_steps 1 --overwrite_output_dir --train_file {own[0]} --do_predict false")
    assert all(path.exists() for path in own)
    assert not [*folder.glob("test_*"), *folder.glob("checkpoint-*/*.json"), *folder.glob("generation_config.json")]


@pytest.mark.parametrize("name", ["README.md", "report.html", "all_results.json"])
def test_a_file_of_the_users_own_is_refused_before_training(classify, tmp_path, name):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text("mine")
    with pytest.raises(SystemExit, match=f"holds {name}, which hf_calib did not write"):
        classify("--overwrite_output_dir")
    assert {path.name: path.read_text() for path in (tmp_path / "run").iterdir()} == {name: "mine"}


def test_a_finished_run_is_not_resumed_afresh_and_no_input_is_written_over(classify):
    folder = classify("--max_steps 1")
    with pytest.raises(SystemExit, match="no checkpoint to resume from"):
        classify("--resume_from_checkpoint")
    with pytest.raises(SystemExit, match="would write over"):
        classify(f"--overwrite_output_dir --train_file {folder}/test_predictions.parquet --text_column input")


def test_a_push_has_only_the_model_and_no_path_or_token(tmp_path, corpus, saved_model, say, hub):
    folder = tmp_path / "run"
    folder.mkdir()
    shutil.copy(corpus / "train.en", folder / "data.txt")
    (folder / "run.yaml").write_text(
        f"hub_token: {TOKEN}\ntrain_file: {folder}/data.txt\nuse_lora: true\nblock_size: 16\n"
    )
    flags = (
        f"--model_name_or_path {saved_model('gpt2')} --output_dir {folder} --push_to_hub --hub_strategy checkpoint "
        "--save_strategy epoch"
    )
    say("language-model", folder / "run.yaml", *QUICK, *flags.split())
    assert {name for name in hub.files if "/" not in name} == {
        *("adapter_config.json", "adapter_model.safetensors", "tokenizer.json", "tokenizer_config.json"),
        *("calibration.json", "README.md", "reliability.png", "all_results.json"),
    }
    uploaded = [content for commit in hub.commits for content in commit.values()]
    assert not any(secret.encode() in content for secret in (TOKEN, str(tmp_path)) for content in uploaded)
    assert b"hf_calib" in hub.files["README.md"]
    assert stored(folder, "adapter_config.json")["base_model_name_or_path"] == str(tmp_path / "gpt2")


def test_a_second_run_is_refused_and_a_killed_one_leaves_no_lock(classify, tmp_path):
    script = (
        "import sys; from hf_calib.io.folder import RunFolder\nwith RunFolder(sys.argv[1]).locked(): "
        "print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path / "run"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as first:
        first.stdout.readline()
        with pytest.raises(SystemExit, match="Another run is using"):
            classify()
        first.kill()
    assert (classify("--max_steps 1") / "all_results.json").exists()


def test_a_kill_at_any_point_of_a_save_leaves_the_old_files_or_the_new(tmp_path):
    def save(value):
        with RunFolder(folder).saving("model", "the model") as staging:
            (staging / "model.safetensors").write_text(str(value))
            Record(prior=np.array([value]), smoothing=value).write(staging)

    def save_until_killed():
        operations = count()

        def kill_in_time(event, arguments):
            if event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir") and next(operations) == operation:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(kill_in_time)
        save(2.0)

    seen = []
    for operation in count():
        folder = tmp_path / str(operation)
        save(1.0)
        was_killed = exit_code_of_fork(save_until_killed)
        record = Record.load(folder)
        assert record.smoothing == record.prior[0] == float((folder / "model.safetensors").read_text())
        seen.append(record.smoothing)
        if not was_killed:
            break
    assert seen == sorted(seen)
    assert seen.count(1.0) > 3 < seen.count(2.0)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", ("auto", 0.1, "unigram")),
        ("--label_smoothing_factor 0.2", ("constant", 0.2, "unigram")),
        ("--smoothing_schedule constant", ("constant", 0.1, "unigram")),
        ("--smoothing_schedule linear --smoothing_start 0.2 --label_smoothing_factor 0", ("linear", 0, "unigram")),
        ("--label_smoothing_factor 0", ("constant", 0, "uniform")),
        ("--do_eval false", ("constant", 0.1, "unigram")),
    ],
)
def test_steering_is_the_default_and_an_explicit_flag_means_what_it_meant(flags, expected):
    from hf_calib.recipes import translate

    from hf_calib.recipe.flags import parse

    args = parse(translate.Options, ["--from_scratch", "--use_cpu", *flags.split()], translate.defaults)[1]
    assert (args.smoothing_schedule, args.label_smoothing_factor, args.smoothing_prior) == expected


def test_measuring_again_uses_the_stored_repair(classify, tickets, say, tmp_path):
    folder = classify("--repair vector")
    say(
        "classify-text",
        *QUICK,
        "--model_name_or_path",
        folder,
        "--do_train",
        "false",
        "--test_file",
        tickets / "test.csv",
        "--output_dir",
        tmp_path / "again",
    )
    for name in ("temperature", "test_calibrated_nll", "test_repaired_nll"):
        assert stored(tmp_path / "again", "all_results.json")[name] == pytest.approx(
            stored(folder, "all_results.json")[name], rel=1e-5
        )


def test_labels_may_count_the_classes_that_a_model_names(classify, tickets, tmp_path):
    folder, test = classify(), pd.read_csv(tickets / "test.csv")
    test.assign(label=pd.factorize(test.label, sort=True)[0]).to_csv(tmp_path / "numbers.csv")
    files = " ".join(f"--{split}_file {tmp_path}/numbers.csv" for split in ("train", "validation", "test"))
    again = classify(f"--model_name_or_path {folder} --do_train false {files}", "again")
    assert stored(again, "all_results.json")["test_accuracy"] == stored(folder, "all_results.json")["test_accuracy"]


def test_codes_stay_apart_and_lists_of_tags_are_named(tickets, say, tmp_path, caplog):
    flags = [*QUICK, "--model_name_or_path", tickets / "base", "--output_dir", tmp_path / "run", "--train_file"]
    say("classify-text", *flags, FIXTURES / "faults" / "tags.csv")
    assert "several labels a row" in caplog.text
    assert stored(tmp_path / "run", "config.json")["problem_type"] == "multi_label_classification"
    say("classify-text", *flags, FIXTURES / "faults" / "class_codes.csv", "--overwrite_output_dir")
    names = stored(tmp_path / "run", "config.json")["id2label"].values()
    assert sorted(names) == sorted(pd.read_csv(FIXTURES / "faults" / "class_codes.csv", dtype=str).label.unique())


def test_spellings_that_differ_only_between_files_are_one_class(classify, tickets, tmp_path, caplog):
    test = pd.read_csv(tickets / "test.csv")
    test.assign(label=test.label.str.upper()).to_csv(tmp_path / "upper.csv")
    with caplog.at_level("INFO", "hf_calib"):
        folder = classify(f"--max_steps 1 --test_file {tmp_path}/upper.csv")
    assert len(stored(folder, "config.json")["id2label"]) == 3
    assert "'LOGIN' as 'login'" in caplog.text


def test_pairs_without_a_header_and_targets_in_an_unknown_script(tmp_path, saved_model, say):
    flags = [
        *QUICK,
        "--train_file",
        FIXTURES / "faults" / "no_header.tsv",
        "--output_dir",
        tmp_path / "run",
        "--generation_max_length",
        4,
    ]
    with pytest.raises(SystemExit, match="--column_names"):
        say("translate", *flags, "--from_scratch")
    with pytest.raises(SystemExit, match=r"\d\d% of the tokens of the train targets are unknown"):
        say("translate", *flags, "--column_names", "en", "de", "--model_name_or_path", saved_model("t5"))
    say(
        "translate",
        *flags,
        "--column_names",
        "a,b",
        "--source_column",
        "b",
        "--target_column",
        "a",
        "--from_scratch",
        "--hidden_size",
        16,
        "--desmooth",
    )
    row = pd.read_parquet(tmp_path / "run" / "validation_predictions.parquet").iloc[0]
    assert (
        f"{row.reference}\t{row.source}\t{row['column.column_3']}"
        in (FIXTURES / "faults" / "no_header.tsv").read_text()
    )
    assert stored(tmp_path / "run")["task"]["desmooth"]
    assert "--desmooth" in (tmp_path / "run" / "README.md").read_text()
    assert load_file(tmp_path / "run" / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "values"), [("a.png", np.uint16(32768)), ("a.pgm", np.uint16(32768)), ("a.tif", np.float32(0.5))]
)
def test_deep_images_are_scaled(tmp_path, name, values):
    Image.fromarray(np.full((4, 4), values)).save(tmp_path / name)
    assert open_image({"bytes": None, "path": tmp_path / name}, name).getpixel((0, 0)) == (128, 128, 128)


def test_an_image_of_unknown_range_is_refused(tmp_path):
    Image.fromarray(np.full((4, 4), 70_000, np.int32)).save(tmp_path / "a.tif")
    with pytest.raises(ValueError, match="32 bits"):
        open_image({"bytes": None, "path": tmp_path / "a.tif"}, "a.tif")


def test_a_corpus_on_one_line_is_tokenised_in_pieces_to_the_same_tokens(tmp_path):
    text, tokenizer = " ".join("abcde" * 30_000), tiny.tokenizer()
    (tmp_path / "one.txt").write_text(text)
    rows = read_lines(tmp_path / "one.txt")
    blocks = tokenise_text(rows, "train", tokenizer, 1000, None, masked=True)
    assert max(map(len, rows["text"])) < 30_000
    assert [token for row in blocks["input_ids"] for token in row[:-1]] == tokenizer(text).input_ids[:-1]


def test_a_console_without_greek_letters():
    command = [sys.executable, "-m", "hf_calib.cli", "report", FIXTURES / "release_1" / "translation"]
    done = subprocess.run([*command, "--verbose"], capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert (done.returncode, b"Did it learn?" in done.stdout) == (0, True)
