import json

import pytest
import torch
import torch.nn.functional as F
from hf_calib.recipes import language_model
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from hf_calib.calibration.record import Record
from hf_calib.recipe.flags import parse
from tests import tiny


def run(corpus, text):
    language_model.main(f"--output_dir {corpus / 'out'} --max_steps 3 --disable_tqdm --use_cpu {text}".split())
    return json.loads((corpus / "out" / "all_results.json").read_text())


def test_strided_perplexity_equals_a_plain_loop(corpus, saved_model):
    results = run(
        corpus,
        f"--model_name_or_path {saved_model('gpt2')} --do_train false --test_file {corpus / 'test.en'} "
        "--block_size 8 --stride 3",
    )
    model = tiny.model("gpt2").eval()
    tokens = torch.tensor(tiny.tokenizer()((corpus / "test.en").read_text(), add_special_tokens=False).input_ids)
    losses = []
    for place in range(1, len(tokens)):
        start = next(start for start in range(0, len(tokens), 3) if place < start + 8)
        losses.append(F.cross_entropy(model(tokens[None, start:place]).logits[0, -1], tokens[place]).item())
    assert results["test_tokens"] == len(losses)
    assert results["test_nll"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)


def test_lora_learns_completions_only(corpus, saved_model):
    rows = corpus / "rows.jsonl"
    rows.write_text('{"prompt": "a b c", "completion": " d e"}\n' * 10)
    results = run(
        corpus,
        f"--model_name_or_path {saved_model('llama')} --train_file {rows} --test_file {rows} --use_lora "
        f"--validation_file {rows} --learning_rate 0.05",
    )
    logits = AutoModelForCausalLM.from_pretrained(corpus / "out")(torch.tensor([[4, 5, 6, 7, 8]])).logits[0, 2:]
    assert results["test_tokens"] == 30
    assert results["test_nll"] == pytest.approx(
        F.cross_entropy(logits, torch.tensor([7, 8, tiny.EOS])).item(), rel=1e-5
    )
    assert results["test_nll"] < results["before_nll"]
    assert not (corpus / "out" / "model.safetensors").exists()


def test_a_masked_model_is_recognised(corpus, saved_model):
    results = run(
        corpus,
        f"--model_name_or_path {saved_model('bert')} --train_file {corpus / 'train.en'} --test_file "
        f"{corpus / 'train.de'} --block_size 16",
    )
    assert results["test_tokens"] == pytest.approx(0.15 * len((corpus / "train.de").read_text().split()), rel=0.25)


@pytest.mark.parametrize(("task", "auto"), [("causal", AutoModelForCausalLM), ("masked", AutoModelForMaskedLM)])
def test_from_scratch_on_the_bundled_sample(corpus, task, auto):
    results = run(
        corpus, f"--from_scratch --task {task} --hidden_size 32 --num_layers 1 --max_steps 20 --learning_rate 0.005"
    )
    assert results["test_nll"] < results["before_nll"]
    assert json.loads((corpus / "out" / "calibration.json").read_text())["objective"]["smoothing_prior"] == "unigram"
    assert auto.from_pretrained(corpus / "out").config.vocab_size == len(AutoTokenizer.from_pretrained(corpus / "out"))


def test_a_missing_column_lists_those_found(corpus):
    (corpus / "rows.csv").write_text("id,body\n1,a b\n")
    with pytest.raises(SystemExit, match=r"'prompt' and 'completion', or 'text', .*Found: 'id', 'body'"):
        run(corpus, f"--train_file {corpus / 'rows.csv'}")


@pytest.mark.parametrize(("version", "start"), [(None, 0), (2, 0.05), (3, 0)])
def test_steering_starts_at_zero_unless_an_earlier_release_began_the_run(tmp_path, version, start):
    flags = ["--use_cpu"]
    if version:
        Record({"smoothing_schedule": "auto", "label_smoothing_factor": 0.05}).write(tmp_path)
        path = tmp_path / "calibration.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": version}))
        flags += ["--resume_from_checkpoint", str(tmp_path)]
    _, args = parse(language_model.Options, flags, language_model.defaults)
    assert (args.smoothing_schedule, args.label_smoothing_factor) == ("auto", start)
