"""Ways in which training could go wrong without a word."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from hf_calib import CalibCollator, CalibrationMeter
from hf_calib.data import text
from hf_calib.errors import InputError
from hf_calib.io.images import open_image
from hf_calib.losses.smoothing import label_loss, smoothed_targets
from hf_calib.metrics.texts import word_accuracy
from hf_calib.modeling import folding
from hf_calib.tasks.chats import Chat, ChatTokenizer, tokenise_chats
from tests import oracles, tiny

FAULTS = Path(__file__).parents[1] / "fixtures" / "faults"
QUICK = "--use_cpu --disable_tqdm --save_strategy no --eval_strategy no"


def test_a_model_in_bfloat16_is_trained_as_its_float32_copy(tmp_path):
    models = [tiny.model("gpt2").bfloat16(), tiny.model("gpt2").bfloat16().float()]
    for model in models:
        tiny.trainer(tmp_path, model, tiny.rows("gpt2"), max_steps=3, learning_rate=1e-5).train()
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["resnet", "convnext"])
def test_an_image_model_in_bfloat16_is_measured(tmp_path, family):
    models = [tiny.classifier(family).bfloat16(), tiny.classifier(family).bfloat16().float()]
    half, full = (tiny.trainer(tmp_path, each, processing_class=None).evaluate(tiny.images()) for each in models)
    assert half["eval_nll"] == pytest.approx(full["eval_nll"], rel=0.05)


def test_under_class_weights_a_certain_negative_keeps_its_smoothed_target():
    weights, logits = torch.tensor([0.505, 50.0]), torch.tensor([[0.95, 0.05]]).log().requires_grad_()
    targets = smoothed_targets(torch.tensor([[1.0, 0.0]]), 0.1, torch.tensor([0.5, 0.5]), weights)
    loss = label_loss(logits.log_softmax(-1), targets).sum()
    assert loss.item() == pytest.approx(0.505 * F.cross_entropy(logits, torch.tensor([0]), label_smoothing=0.1).item())
    assert torch.autograd.grad(loss, logits)[0].abs().max() < 1e-6


def test_packed_rows_become_one_under_flash_attention():
    model, rows = tiny.model("llama"), [{"input_ids": [4, 5, 6], "seq_lengths": [2, 1]}] * 2
    model.config._attn_implementation_internal = "flash_attention_2"
    assert CalibCollator(tiny.tokenizer(), model)(rows)["position_ids"].tolist() == [[0, 1, 0, 0, 1, 0]]


@pytest.mark.parametrize("processor", [None, tiny.tokenizer()], ids=["stock collator", "ours"])
def test_left_padding_changes_no_figure(tmp_path, processor):
    model, rows = tiny.model("gpt2", initializer_range=0.5), tiny.rows("gpt2")
    expected = oracles.hard_label_metrics(*tiny.logits_and_targets(model, rows))["nll"]
    fills = {"input_ids": tiny.PAD, "attention_mask": 0, "labels": -100}
    padded = [{name: [fills[name]] * (12 - len(values)) + values for name, values in row.items()} for row in rows]
    measured = tiny.trainer(tmp_path, model, processing_class=processor).evaluate(padded)
    assert measured["eval_nll"] == pytest.approx(expected, rel=1e-5)


def test_a_text_that_is_closed_already_is_not_closed_again():
    def tokens(ending):
        rows = Dataset.from_dict(
            {name: ["a b" + ending] for name in ("source", "target", "text", "completion")} | {"prompt": ["c"]}
        )
        made = [
            text.tokenise_pairs(rows, "", tiny.tokenizer(), "", 9, 9),
            text.tokenise_texts(rows, "", tiny.tokenizer(), 9),
            text.tokenise_completions(rows, "", tiny.tokenizer(), 9),
            text.tokenise_text(rows, "", tiny.tokenizer(), 9, None, False),
        ]
        return [each.to_dict() for each in made]

    assert tokens(" </s>") == tokens("")


@pytest.mark.parametrize(
    ("extra", "dropped"),
    [
        ({"tool_calls": [{"function": {"name": "z", "arguments": {}}}]}, "tool call 'z'"),
        ({"thinking": "y"}, "reasoning"),
    ],
)
def test_what_a_template_drops_is_named(extra, dropped):
    chat = Chat([{"role": "user", "content": "b"}, {"role": "assistant", "content": "c", **extra}])
    template = ChatTokenizer(tiny.tokenizer(chat_template=tiny.CHAT_TEMPLATE))
    with pytest.raises(InputError, match=f"drops the assistant's {dropped}"):
        tokenise_chats(Dataset.from_dict({"chat": [json.dumps(chat)]}), "train", template, 64)


@pytest.mark.parametrize("is_tied", [True, False])
def test_lora_learns_an_end_token_that_the_base_never_trained(tmp_path, say, is_tied):
    for part in (tiny.model("llama", tie_word_embeddings=is_tied), tiny.tokenizer(chat_template=tiny.CHAT_TEMPLATE)):
        part.save_pretrained(tmp_path / "base")
    turns = [{"role": "user", "content": "b"}, {"role": "assistant", "content": "c"}]
    (tmp_path / "chats.jsonl").write_text((json.dumps({"messages": turns}) + "\n") * 4)
    flags = f"--model_name_or_path {tmp_path}/base --train_file {tmp_path}/chats.jsonl --output_dir {tmp_path}/run"
    flags += f" {QUICK} --use_lora --max_steps 40 --learning_rate 0.03 --do_eval false --show_examples 1"
    assert "1. u b <mask> a⟦c <mask>⟧" in say("language-model", *flags.split())
    say("export", tmp_path / "run", tmp_path / "model")
    tokens = tiny.tokenizer()("u b <mask> a c", add_special_tokens=False, return_tensors="pt").input_ids
    # An adapter alone leaves every logit near 0, and this probability under 0.1.
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model")(tokens).logits[0, -1].softmax(0)[tiny.MASK] > 0.5


def test_a_script_without_spaces_is_graded_by_its_letters():
    assert word_accuracy(["今日は公園に行きます"], ["今日は公園へ行きます"]) == pytest.approx([90])


def test_compiling_holds_after_an_evaluation(tmp_path):
    trainer = tiny.trainer(tmp_path, tiny.model("gpt2"), tiny.rows("gpt2"), max_steps=1, torch_compile_backend="eager")
    trainer.evaluate(tiny.rows("gpt2"))
    trainer.train()
    assert hasattr(trainer.model_wrapped, "_orig_mod")


def test_a_transparent_image_lies_on_white():
    Image.new("RGBA", (2, 2), (0, 0, 0, 0)).save(buffer := io.BytesIO(), "png")
    assert np.asarray(open_image({"bytes": buffer.getvalue()}, "")).min() == 255


def test_a_missing_fold_does_not_pass_for_rounding():
    logits, allowed = torch.randn(8, 50).bfloat16().double(), folding.tolerance(torch.bfloat16)
    assert folding.mismatch(logits, logits / 1.02) < allowed
    assert not folding.shows_repair(logits, logits / 1.02, logits, allowed)
    assert folding.shows_repair((logits / 1.02).bfloat16().double(), logits / 1.02, logits, allowed)


def test_the_meter_tells_probabilities_from_logits():
    meter, probs, labels = CalibrationMeter(), torch.tensor([[0.7, 0.3, 0.0]]), torch.tensor([0])
    with pytest.raises(InputError, match="probs="):
        meter.update(probs, labels)
    meter.update(probs=probs, labels=labels)
    assert meter.compute()["confidence"] == pytest.approx(0.7)
    assert meter.compute()["entropy"] == pytest.approx(-0.7 * np.log(0.7) - 0.3 * np.log(0.3))


def test_a_repeated_choice_is_one_answer(tmp_path, say, saved_model):
    flags = f"--model_name_or_path {saved_model('gpt2')} --test_file {FAULTS}/choices_repeated.jsonl"
    say("multiple-choice", *flags.split(), "--output_dir", tmp_path / "run", "--use_cpu")
    rows = pd.read_parquet(tmp_path / "run" / "test_predictions.parquet")
    assert {*rows.label} == {0}
    assert np.isneginf(np.stack(rows.logits)[:, 2]).all()


@pytest.mark.parametrize(
    "flags", ["--use_lora", "--text_column team text", "--text_pair_column team", "--use_lora --multi_label"]
)
def test_predict_on_an_export_repeats_the_runs_probabilities(classify, tickets, tmp_path, say, flags):
    folder = classify(f"{flags} --repair none --max_steps 8 --max_eval_samples 40 --max_predict_samples 20")
    say("export", folder, tmp_path / "model")
    stored = pd.read_parquet(folder / "test_predictions.parquet")
    for source in (folder, tmp_path / "model"):
        say("predict", source, tickets / "test.csv", "--output", tmp_path / "out.jsonl", "--overwrite")
        rows = pd.read_json(tmp_path / "out.jsonl", lines=True)[:20]
        if "multi" in flags:
            expected = [np.exp(row[0][1]) for row in stored.target_logits]
            assert rows.probability_billing.tolist() == pytest.approx(expected, abs=1e-4)
        else:
            assert rows.confidence.tolist() == pytest.approx(stored.confidence.tolist(), abs=1e-4)
    if "team" in flags:
        model = AutoModelForSequenceClassification.from_pretrained(folder)
        given = (rows.text[0], rows.team[0]) if "pair" in flags else (f"{rows.team[0]} {rows.text[0]}",)
        logits = model(**tiny.tokenizer()(*given, return_tensors="pt")).logits
        assert logits.softmax(1).max().item() == pytest.approx(rows.confidence[0], abs=1e-4)


def test_a_group_stays_in_one_split_and_a_class_that_the_model_lacks_is_wrong(tickets, tmp_path, say):
    table = pd.read_csv(tickets / "train.csv").assign(customer=lambda rows: rows.index // 7)
    table.to_csv(tmp_path / "all.csv", index=False)
    flags = f"--model_name_or_path {tickets}/base --train_file {tmp_path}/all.csv --group_column customer {QUICK}"
    say("classify-text", *flags.split(), "--max_steps", 30, "--learning_rate", 0.02, "--output_dir", tmp_path / "run")
    held = pd.read_parquet(tmp_path / "run" / "validation_predictions.parquet")["column.customer"].astype(int)
    assert table.customer.isin(held).sum() == len(held) < len(table) / 2

    table.loc[:29, "label"] = "spam"
    table.to_csv(tmp_path / "fresh.csv", index=False)
    flags = f"--model_name_or_path {tmp_path}/run --test_file {tmp_path}/fresh.csv --do_train false {QUICK}"
    assert "30 rows have a class" in say("classify-text", *flags.split(), "--output_dir", tmp_path / "again")
    say("predict", tmp_path / "run", tmp_path / "fresh.csv", "--output", tmp_path / "out.csv")
    accuracy = json.loads((tmp_path / "again" / "all_results.json").read_text())["test_repaired_accuracy"]
    assert accuracy == pytest.approx((pd.read_csv(tmp_path / "out.csv").prediction == table.label).mean())


def test_a_decoder_without_a_padding_token_classifies_and_cut_off_weights_are_named(tickets, tmp_path, say):
    for part in (tiny.model("llama", pad_token_id=None), tiny.tokenizer()):
        part.save_pretrained(tmp_path / "base")
    flags = f"--model_name_or_path {tmp_path}/base --train_file {tickets}/train.csv --max_steps 2 {QUICK}".split()
    say("classify-text", *flags, "--output_dir", tmp_path / "run")
    assert json.loads((tmp_path / "run" / "config.json").read_text())["pad_token_id"] == tiny.PAD
    for folder in ("run", "base"):
        weights = tmp_path / folder / "model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(SystemExit, match=r"model\.safetensors is cut off"):
        say("export", tmp_path / "run", tmp_path / "model")
    with pytest.raises(SystemExit, match="is cut off"):
        say("classify-text", *flags, "--output_dir", tmp_path / "other")
