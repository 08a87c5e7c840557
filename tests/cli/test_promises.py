"""A promise through a sequence of commands: its conditions stay with it, and `check` reads labels as training did."""

import json
import shlex
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import hf_calib
from hf_calib.calibration.record import Record
from hf_calib.calibration.repairs import Temperature, TopLabel
from hf_calib.cli import main
from hf_calib.errors import InputError
from hf_calib.io.prediction_files import read_predictions

QUICK = "--use_cpu --disable_tqdm --save_strategy no --eval_strategy no --learning_rate 0.02 --max_steps 60"


def trained(tickets, folder, flags):
    files = " ".join(f"--{split}_file {tickets}/{split}.csv" for split in ("train", "validation", "test"))
    main(f"classify-text {files} --model_name_or_path {tickets}/base {QUICK} --output_dir {folder} {flags}".split())
    return folder


@pytest.fixture(scope="module")
def promised(tmp_path_factory, tickets):
    return trained(tickets, tmp_path_factory.mktemp("promised"), "--max_error 0.3")


@pytest.fixture(scope="module")
def urgent(tmp_path_factory, tickets):
    return trained(tickets, tmp_path_factory.mktemp("urgent"), "--max_error 0.3 --label_column urgent")


@pytest.fixture
def copy(promised, tmp_path):
    return shutil.copytree(promised, tmp_path / "run")


@pytest.fixture
def table(tickets):
    """Distinct tickets that no model here was trained on."""
    train, test = (pd.read_csv(tickets / f"{split}.csv") for split in ("train", "test"))
    return test[~test.text.isin(train.text)].drop_duplicates("text", ignore_index=True)


@pytest.fixture
def foreign(tmp_path):
    (tmp_path / "foreign.txt").write_text("\n".join(f"今 天 {number}" for number in range(200)), encoding="utf-8")
    return tmp_path / "foreign.txt"


def calibration_in(folder):
    return Record.load(folder).calibration


def refusal(*words):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, words)))
    return str(stop.value.code)


def test_rows_of_no_class_are_never_dropped_from_a_promise_unasked(copy, foreign, say):
    say("report", copy, "--out_of_scope_file", foreign)
    assert "--out_of_scope_file" in refusal("report", copy, "--repair", "top_label", "--max_error", 0.3)
    assert calibration_in(copy).abstention.out_of_scope_share == 0.2
    for share, expected in ((0.1, 0.1), (0, None)):
        say("report", copy, "--out_of_scope_share", share)
        assert calibration_in(copy).abstention.out_of_scope_share == expected


def test_an_export_keeps_a_promise_that_withstands_such_rows(copy, foreign, tmp_path, say):
    record = Record.load(copy)
    unfoldable = replace(record.calibration, repair=TopLabel.fit(read_predictions(copy)), fallbacks=[Temperature(2.0)])
    replace(record, calibration=unfoldable).save(copy)
    say("report", copy, "--out_of_scope_file", foreign)
    hf_calib.export(copy, tmp_path / "model")
    promise = calibration_in(tmp_path / "model").abstention
    assert promise == calibration_in(copy).abstention and promise.threshold and promise.out_of_scope_share


def test_an_export_that_cannot_keep_the_promise_accepts_nothing_until_it_is_set_again(
    copy, foreign, tickets, tmp_path, say
):
    say("report", copy, "--repair", "top_label", "--out_of_scope_file", foreign)
    assert "nothing is accepted" in hf_calib.export(copy, tmp_path / "model").lines[0]
    said = say("predict", tmp_path / "model", tickets / "test.csv", "--output", tmp_path / "out.csv")
    assert said.startswith("- No row is accepted") and not pd.read_csv(tmp_path / "out.csv").accepted.any()

    again = ["calibrate", tmp_path / "model", "--validation_file", tickets / "test.csv", "--output_dir", tmp_path / "a"]
    assert "--out_of_scope_file" in refusal(*again)
    assert not (tmp_path / "a" / "config.json").exists()
    say(*again, "--out_of_scope_file", foreign)
    promise = calibration_in(tmp_path / "a").abstention
    assert (promise.max_error, promise.out_of_scope_share, promise.threshold is None) == (0.3, 0.2, False)


def test_an_unreadable_file_of_such_rows_is_refused_before_training(tickets, tmp_path):
    (tmp_path / "foreign.csv").write_text("first,second\na,b\n")
    with pytest.raises(SystemExit, match="needs the column"):
        trained(tickets, tmp_path / "run", f"--max_error 0.3 --out_of_scope_file {tmp_path}/foreign.csv")
    assert not (tmp_path / "run" / "config.json").exists()


def test_the_suggested_command_keeps_the_conditions(copy, foreign, say):
    said = say("report", copy, "--max_error", 0.001, "--out_of_scope_file", foreign)
    assert f"hf-calib report {copy} --out_of_scope_file {shlex.quote(str(foreign))} --max_error 0." in said


def test_groups_that_report_was_told_of_hold_for_the_export(copy, tmp_path, say):
    say("report", copy, "--max_error", 0.99, "--group_column", "team", "--repair", "top_label")
    hf_calib.export(copy, tmp_path / "model")
    assert max(calibration_in(tmp_path / "model").curve.independent) <= 2


def test_fresh_rows_without_the_stored_groups_need_a_word_on_them(copy, table, tmp_path, say):
    say("report", copy, "--max_error", 0.99, "--group_column", "team")
    table[["text", "label"]].to_csv(tmp_path / "fresh.csv", index=False)
    again = ["calibrate", copy, "--validation_file", tmp_path / "fresh.csv", "--output_dir", tmp_path / "again"]
    assert "--group_column none" in refusal(*again)
    say(*again, "--group_column", "none")
    assert max(calibration_in(tmp_path / "again").curve.independent) > 100


def test_a_model_is_not_blamed_for_rows_that_were_cut(tickets, tmp_path, say):
    run = trained(tickets, tmp_path / "run", "--max_error 0.3 --max_seq_length 2")
    remedy = calibration_in(run).abstention.remedy()
    assert "was cut. Raise the recipe's limit" in remedy and "better model" not in remedy
    assert "can never be accepted" in say("report", run)


def test_a_model_that_can_promise_nothing_is_not_to_be_shipped(copy, say):
    said = say("report", copy, "--max_error", 0.01, "--group_column", "team", "--no_store")
    assert "Do not ship it" in said and "hf-calib export" not in said


def test_fresh_rows_may_bring_more_new_classes_than_the_model_has(copy, tickets, table, tmp_path, say):
    table = table[~table.text.isin(pd.read_csv(tickets / "train.csv").text)].reset_index(drop=True)
    is_new = table.index % 4 == 0
    fresh = table.assign(label=table.label.where(~is_new, [f"new kind {row}" for row in table.index]))
    fresh.to_csv(tmp_path / "fresh.csv", index=False)
    say("calibrate", copy, "--validation_file", tmp_path / "fresh.csv", "--output_dir", tmp_path / "again")
    answers = pd.DataFrame(hf_calib.load(tmp_path / "again").predict(table.text))
    right = answers.prediction == fresh.label
    assert calibration_in(tmp_path / "again").curve.errors[-1] == pytest.approx((~right).sum(), abs=6)
    assert answers.p_correct.mean() == pytest.approx(right.mean(), abs=0.02)
    assert f"at a mean p_correct of {answers.p_correct.mean():.1%}" in say("report", tmp_path / "again", "--verbose")
    fresh.assign(label=fresh.label + "s").to_csv(tmp_path / "other.csv", index=False)
    other = ["calibrate", copy, "--validation_file", tmp_path / "other.csv", "--output_dir", tmp_path / "other"]
    assert "must be trained first" in refusal(*other)


def test_a_confidence_level_alone_changes_the_stored_promise(copy, say):
    say("report", copy, "--confidence_level", 0.99)
    promise = calibration_in(copy).abstention
    assert (promise.max_error, promise.confidence_level) == (0.3, 0.99)


def test_calibrating_again_reads_the_same_column_and_chooses_the_threshold_anew(urgent, table, tmp_path, say):
    fresh = table.assign(urgent=np.where(table.text >= "d", "yes", table.urgent))
    fresh.to_csv(tmp_path / "fresh.csv", index=False)
    hf_calib.export(urgent, tmp_path / "model")
    assert hf_calib.load(tmp_path / "model").check(fresh)["verdict"] == "broken"
    say("calibrate", tmp_path / "model", "--validation_file", tmp_path / "fresh.csv", "--output_dir", tmp_path / "a")
    outcome = hf_calib.load(tmp_path / "a").check(fresh)
    assert (outcome["label_column"], outcome["verdict"]) == ("urgent", "holds")
    assert outcome["accepted"] > len(fresh) / 2


def test_calibrating_again_keeps_the_means_of_the_training_classes(promised, tickets, tmp_path, say):
    say("calibrate", promised, "--validation_file", tickets / "test.csv", "--output_dir", tmp_path / "again")
    before, after = (Record.load(folder).familiarity for folder in (promised, tmp_path / "again"))
    assert len(after.means) == 3 and np.array_equal(before.means, after.means)


def test_check_takes_no_other_column_for_the_one_that_was_trained_on(urgent, table):
    with pytest.raises(InputError, match="--label_column label if that holds"):
        hf_calib.load(urgent).check(table.drop(columns="urgent"))
    outcome = hf_calib.load(urgent).check(table[["text", "team"]])
    assert (outcome["labelled"], outcome["label_column"]) == (0, None)
    assert "--label_column" in outcome["notes"][0]


def test_check_reads_labels_as_the_recipes_do(promised, table):
    predictor = hf_calib.load(promised)
    expected = predictor.check(table)["error"]
    numbers = table.label.map({"billing": 0, "login": 1, "refund": 2})
    assert predictor.check(table.text, numbers.tolist())["error"] == expected
    assert predictor.check(table.text, [*table.label[:40], *[-1] * (len(table) - 40)])["labelled"] == 40
    corrections = predictor.check(["a k", "b k"], ["refund", "refund"])
    assert (corrections["labelled"], corrections["error"]["value"]) == (2, 1)
    with pytest.raises(InputError, match="none of the model's"):
        predictor.check(table.text, ["north"] * len(table))


def test_check_counts_every_labelled_copy_in_any_order(promised, table):
    predictor = hf_calib.load(promised)
    expected = predictor.check(table)
    unlabelled_first = predictor.check([*table.text] * 2, [None] * len(table) + [*table.label])
    assert (unlabelled_first["error"], expected["verdict"]) == (expected["error"], "holds")

    frequent = pd.concat([table, pd.DataFrame({"text": ["a k k"] * 200, "label": "refund"})])
    answers, outcome = pd.DataFrame(predictor.predict(frequent, tighten=False)), predictor.check(frequent)
    assert outcome["error"]["value"] == pytest.approx((answers.prediction != answers.label)[answers.accepted].mean())
    assert outcome["verdict"] == "broken"
    outcome = predictor.check(frequent[: len(table) + 80])
    assert outcome["verdict"] == "cannot tell" and "recur" in outcome["why"]


def test_check_reads_several_labels_as_training_did(tickets, table, tmp_path):
    def with_sets(rows):
        return rows.assign(topics=rows.label + np.where(rows.text.str.contains("k"), "+k", ""))

    for split in ("train", "validation", "test"):
        with_sets(pd.read_csv(tickets / f"{split}.csv")).to_csv(tmp_path / f"{split}.csv", index=False)
    shutil.copytree(tickets / "base", tmp_path / "base")
    flags = "--label_column topics --label_separator + --max_error 0.6"
    predictor, table = hf_calib.load(trained(tmp_path, tmp_path / "run", flags)), with_sets(table)
    answers = pd.DataFrame(predictor.predict(table)).query("accepted")
    expected = np.mean([{*row.prediction} != {*row.topics.split("+")} for row in answers.itertuples()])
    nulls = table.assign(topics=table.topics.where(table.index % 2 == 0))
    assert predictor.check(nulls)["labelled"] == len(table)
    for rows in (table, table[["text"]].join(table.topics.str.get_dummies("+"))):
        assert predictor.check(rows)["error"]["value"] == pytest.approx(expected)
    assert predictor.check(table.assign(topics=""))["labelled"] == 0


def test_an_export_that_loses_to_the_baseline_says_so_first(tickets, tmp_path):
    trained(tickets, tmp_path / "run", "--linear_probe false --learning_rate 0 --max_steps 1 --repair none")
    assert json.loads((tmp_path / "run" / "all_results.json").read_text())["test_baseline_accuracy"] > 0.7
    assert hf_calib.export(tmp_path / "run", tmp_path / "model").lines[0].startswith("Not ready.")


def test_a_share_of_such_rows_is_kept_for_a_later_promise(tickets, foreign, tmp_path, say):
    folder = trained(tickets, tmp_path / "run", f"--out_of_scope_file {foreign} --out_of_scope_share 0.4")
    say("report", folder, "--max_error", 0.3)
    assert calibration_in(folder).abstention.out_of_scope_share == 0.4


def test_a_grown_validation_file_makes_no_used_row_new(tickets, table, tmp_path, say):
    folder = trained(tickets, tmp_path / "run", "--max_error 0.3 --smoothing_schedule auto")
    record = Record.load(folder)
    replace(record, task=record.task | {"models_compared": 3}).save(folder)
    before = pd.read_parquet(folder / "validation_predictions.parquet")
    assert {*before.used} == {"", "steering", "training"}
    fresh = table[~table.text.isin(before.input)]
    grown = pd.concat([pd.read_csv(tickets / "validation.csv"), fresh]).sample(frac=1, random_state=0)
    # As many rows as before, so that their number cannot tell them apart.
    other = fresh.sample(len(before), replace=True, random_state=0)

    for name, rows, old_answers in (("grown", grown, record.calibration.curve.answers), ("other", other, 0)):
        rows.to_csv(tmp_path / "rows.csv", index=False)
        say("calibrate", folder, "--validation_file", tmp_path / "rows.csv", "--output_dir", tmp_path / name)
        after = Record.load(tmp_path / name)
        assert after.calibration.curve.answers == old_answers + len({*rows.text} - {*before.input})
        assert after.task.get("models_compared") == (3 if old_answers else None)


@pytest.mark.parametrize("flags", ["", "--fold_calibration"])
def test_the_repair_is_not_fitted_on_rows_that_were_trained_on(tickets, tmp_path, flags):
    validation, train = (pd.read_csv(tickets / f"{split}.csv") for split in ("validation", "train"))
    clean = validation[~validation.text.isin(train.text)]
    found = []
    for name, rows in (("clean", clean), ("leaky", pd.concat([clean, train]))):
        rows.to_csv(tmp_path / "rows.csv", index=False)
        given = f"--validation_file {tmp_path}/rows.csv --repair temperature --smoothing_schedule constant {flags}"
        found.append(calibration_in(trained(tickets, tmp_path / name, f"{given} --linear_probe false")))
    assert found[0].repair.temperature == pytest.approx(found[1].repair.temperature, rel=1e-4)
    assert found[0].fitted_on == pytest.approx(found[1].fitted_on, rel=1e-4)
