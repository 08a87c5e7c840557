import json

import pandas as pd
import pytest
import sacrebleu
import torch
from hf_calib.recipes import translate
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from hf_calib import cli
from tests import tiny
from tests.launching import on_two_ranks
from tests.oracles import hard_label_metrics

QUICK = "--max_steps 2 --num_beams 1 --generation_max_length 8 --disable_tqdm --use_cpu"


def flags(corpus, text="", files=("train", "val", "test")):
    names = zip(("train", "validation", "test"), files, strict=False)
    given = [word for name, file in names for word in (f"--{name}_file", corpus / file)]
    return list(map(str, [*given, "--output_dir", corpus / "out", *QUICK.split(), *text.split()]))


def results_in(corpus):
    return json.loads((corpus / "out" / "all_results.json").read_text())


def test_from_scratch_it_learns_and_reports_the_saved_model(corpus, capsys):
    sizes = (
        "--from_scratch --hidden_size 64 --num_layers 1 --dropout 0 --max_steps 500 --learning_rate 0.003 "
        "--max_tokens_per_batch 400"
    )
    cli.main(
        [
            "translate",
            *flags(
                corpus,
                f"{sizes} --smoothing_prior unigram --generation_max_length 12 --save_strategy no --eval_strategy no",
            ),
        ]
    )
    results, out = results_in(corpus), corpus / "out"
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    sources, references = ((corpus / f"test.{side}").read_text().splitlines() for side in ("en", "de"))
    rows = [tokenizer(source, text_target=target) for source, target in zip(sources, references, strict=True)]
    with torch.no_grad():
        expected = hard_label_metrics(*tiny.logits_and_targets(model, rows))
    assert {name: results[f"test_{name}"] for name in expected} == pytest.approx(expected, rel=1e-4)
    translations = (out / "test_translations.txt").read_text().splitlines()
    alone = [model.generate(torch.tensor([row["input_ids"]]), max_length=12)[0] for row in rows]
    assert translations == [text.strip() for text in tokenizer.batch_decode(alone, skip_special_tokens=True)]
    assert results["test_bleu"] == pytest.approx(sacrebleu.corpus_bleu(translations, [references]).score)
    assert results["test_chrf"] == pytest.approx(sacrebleu.corpus_chrf(translations, [references]).score)
    assert results["test_bleu"] > 5
    assert results["before_perplexity"] > 10 * results["test_perplexity"]
    assert model.generation_config.max_length == 256
    predictions = pd.read_parquet(out / "test_predictions.parquet")
    assert predictions.source.tolist() == sources
    assert predictions.token_nll.explode().mean() == pytest.approx(results["test_nll"], rel=1e-5)
    cli.main(["report", str(out), "--verbose"])
    assert "tok:13a" in capsys.readouterr().out


@pytest.mark.parametrize("form", ["tsv", "dataset"])
def test_every_form_of_data_gives_the_same_result(corpus, saved_model, form):
    model = f"--model_name_or_path {saved_model('t5')}"
    translate.main(flags(corpus, model))
    expected = results_in(corpus)
    (corpus / "dataset").mkdir()
    for split, name in (("train", "train"), ("val", "validation"), ("test", "test")):
        frame = pd.DataFrame({side: (corpus / f"{split}.{side}").read_text().splitlines() for side in ("de", "en")})
        frame.to_csv(corpus / f"{split}.tsv", sep="\t")
        pd.DataFrame({"translation": frame.to_dict("records")}).to_parquet(corpus / "dataset" / f"{name}.parquet")
    files, extra = (
        (["train.tsv", "val.tsv", "test.tsv"], "") if form == "tsv" else ([], f"--dataset_name {corpus / 'dataset'}")
    )
    translate.main(flags(corpus, f"{model} {extra} --overwrite_output_dir", files))
    assert [results_in(corpus)[name] for name in ("eval_nll", "test_nll")] == [
        expected["eval_nll"],
        expected["test_nll"],
    ]


def test_yaml_holds_flags_and_flags_win(corpus, saved_model):
    (corpus / "run.yaml").write_text(
        f"model_name_or_path: {saved_model('t5')}\nlearning_rate: 1e-4\nsave_strategy: "
        "no\nlabel_smoothing_factor: 0.3\nmax_steps: 9\ndo_predict: false\n"
    )
    translate.main([str(corpus / "run.yaml"), *flags(corpus, files=["train"])])
    state = json.loads((corpus / "out" / "trainer_state.json").read_text())
    assert (state["global_step"], max(log.get("learning_rate", 0) for log in state["log_history"])) == (2, 1e-4)
    assert json.loads((corpus / "out" / "calibration.json").read_text())["objective"]["label_smoothing_factor"] == 0.3
    assert len(pd.read_parquet(corpus / "out" / "validation_predictions.parquet")) == 60


def test_a_finished_run_is_resumed_or_replaced_only_on_request(corpus, saved_model):
    model = f"--model_name_or_path {saved_model('t5')}"
    translate.main(
        flags(corpus, f"{model} --max_steps 3 --load_best_model_at_end --metric_for_best_model chrf --save_steps 1")
    )
    (corpus / "out" / "notes.txt").touch()
    with pytest.raises(SystemExit, match=r"holds a finished run.*--resume_from_checkpoint.*--overwrite_output_dir"):
        translate.main(flags(corpus, model))
    with pytest.raises(SystemExit, match="No such file"):
        translate.main(flags(corpus, f"{model} --overwrite_output_dir", ["missing"]))
    translate.main(flags(corpus, f"{model} --max_steps 4 --resume_from_checkpoint"))
    assert (corpus / "out" / "checkpoint-4").exists()
    translate.main(flags(corpus, f"{model} --overwrite_output_dir"))
    assert [path.name for path in (corpus / "out").glob("checkpoint-*")] == ["checkpoint-2"]
    assert (corpus / "out" / "notes.txt").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("--label_smoothing_factor 1.5", r"must lie in \[0, 1\]"),
        ("--label_smothing_factor 0.1", "Did you mean --label_smoothing_factor"),
        ("--learning_rate fast", "invalid float value"),
        ("--target_lang fr", r"No such file: .*train.fr. Found in .*train.de"),
        ("--max_train_samples 0", "at least 1"),
        ("--test_file {corpus}/empty", "test split is empty"),
        ("--model_name_or_path {corpus}", "Cannot load"),
        ("--from_scratch --max_source_length 5000", "positions for only 1024"),
        ("--from_scratch --metric_for_best_model blue", "metric_for_best_model"),
        ("--from_scratch --do_train false", "from_scratch"),
    ],
)
def test_bad_input_ends_with_one_message(corpus, text, message):
    for side in ("en", "de"):
        (corpus / f"empty.{side}").write_text("\n")
    with pytest.raises(SystemExit, match=message):
        translate.main(flags(corpus, text.format(corpus=corpus)))
    assert not list(corpus.glob("out/*"))


@pytest.mark.slow
def test_two_ranks_and_the_hub(corpus, saved_model, hub):
    model = (
        f"--model_name_or_path {saved_model('t5')} --smoothing_prior unigram --max_tokens_per_batch 99 "
        "--per_device_eval_batch_size 2"
    )
    translate.main(flags(corpus, f"{model} --gradient_accumulation_steps 2"))
    expected, translations = results_in(corpus), (corpus / "out" / "test_translations.txt").read_text()
    done = on_two_ranks(translate.__file__, *flags(corpus, f"{model} --overwrite_output_dir --push_to_hub"))
    assert done.stdout.count("Saved in") == 1
    assert (corpus / "out" / "test_translations.txt").read_text() == translations
    for name in ("eval_nll", "test_ece", "test_tokens", "before_nll"):
        assert results_in(corpus)[name] == pytest.approx(expected[name], rel=1e-5)
    assert hub.files["model.safetensors"] == (corpus / "out" / "model.safetensors").read_bytes()
    assert b"chrF" in hub.files["README.md"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="with GPUs the ranks do connect")
@pytest.mark.slow
def test_ranks_that_do_not_connect_are_stopped(corpus):
    done = on_two_ranks(translate.__file__, *flags(corpus, "--from_scratch --use_cpu false"), check=False)
    assert "separate copy" in done.stderr
    assert not (corpus / "out").exists()


def test_measuring_again_keeps_the_models_own_objective(corpus, saved_model):
    translate.main(
        flags(
            corpus, f"--model_name_or_path {saved_model('t5')} --label_smoothing_factor 0.3 --smoothing_prior unigram"
        )
    )
    with pytest.raises(SystemExit, match="is for training"):
        translate.main(flags(corpus, "--resume_from_checkpoint --do_train false"))
    translate.main(
        flags(
            corpus, f"--model_name_or_path {corpus / 'out'} --do_train false --desmooth --output_dir {corpus / 'again'}"
        )
    )
    first, again = (json.loads((corpus / name / "calibration.json").read_text()) for name in ("out", "again"))
    assert (again["objective"], again["prior_file"]) == (first["objective"], first["prior_file"])
