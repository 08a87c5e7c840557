import json
import random
import re

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from hf_calib.data.collator import packed
from hf_calib.errors import InputError
from hf_calib.tasks.corpus import check_packing
from tests import oracles, tiny


@pytest.fixture
def chats(tmp_path):
    """The assistant always answers `y z`. Its turn ends in `<mask>`, at which the model does not yet stop."""
    draw = random.Random(0)
    for split, count in (("train", 60), ("test", 6)):
        prompts = [" ".join(draw.choices("bcdefg", k=draw.randint(1, 5))) for _ in range(count)]
        turns = [[{"role": "user", "content": text}, {"role": "assistant", "content": "y z"}] for text in prompts]
        pd.DataFrame({"messages": turns}).to_json(tmp_path / f"{split}.jsonl", orient="records", lines=True)
    for part in (tiny.model("llama", initializer_range=0.3), tiny.tokenizer(chat_template=tiny.CHAT_TEMPLATE)):
        part.save_pretrained(tmp_path / "base")
    return tmp_path


def train(say, folder, flags="", model="base"):
    say(
        *f"language-model --model_name_or_path {folder / model} --train_file {folder}/train.jsonl --test_file "
        f"{folder}/test.jsonl --output_dir {folder}/run --use_cpu --disable_tqdm --learning_rate 0.03 --max_steps 30 "
        f"--eval_strategy no --save_strategy no {flags}".split()
    )
    return json.loads((folder / "run" / "all_results.json").read_text())


@pytest.mark.parametrize("flags", ["", "--use_lora --packing --block_size 40"])
def test_a_chat_model_learns_its_turns_alone_and_answers_after_export(chats, say, flags, monkeypatch):
    results = train(say, chats, flags)
    assert results["test_tokens"] == 6 * 3
    assert results["test_nll"] < results["before_nll"] / 2
    prior = tiny.stored_prior(chats / "run")
    assert {tiny.WORDS[token] for token in (prior > 0.01).nonzero()[:, 0]} == {"y", "z", "<mask>"}

    say("export", chats / "run", chats / "model")
    model, tokenizer = (auto.from_pretrained(chats / "model") for auto in (AutoModelForCausalLM, AutoTokenizer))
    losses = []
    for turns in pd.read_json(chats / "test.jsonl", lines=True).messages:
        tokens = tokenizer.apply_chat_template(turns, return_tensors="pt")["input_ids"]
        losses.append(F.cross_entropy(model(tokens).logits[0, -4:-1], tokens[0, -3:]).item())
    assert results["test_repaired_nll"] == pytest.approx(sum(losses) / 6, rel=1e-3)

    (chats / "new.txt").write_text("b c\n")
    for source in ("run", "model"):
        for name in ("new.txt", "test.jsonl"):
            say("predict", chats / source, chats / name, "--output", chats / "out.jsonl", "--overwrite")
            assert {*pd.read_json(chats / "out.jsonl", lines=True).prediction} == {"y z"}
    monkeypatch.chdir(chats / "model")
    exec(re.search("```python\n(.*?)```", (chats / "model" / "README.md").read_text("utf-8"), re.DOTALL)[1], {})


def test_a_model_without_a_template_is_refused_or_borrows_one(chats, say, saved_model):
    saved_model("gpt2")
    with pytest.raises(SystemExit, match=r"no chat template.*--chat_template"):
        train(say, chats, model="gpt2")
    assert train(say, chats, f"--chat_template {chats / 'base'} --max_steps 1", "gpt2")["test_tokens"] == 18


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_packed_rows_give_the_gradients_of_each_document_alone(tmp_path, family):
    model, rows = tiny.model(family, use_cache=True), tiny.rows(family, 9)
    for row in rows[::2]:
        row["labels"] = [-100, -100, *row["labels"][2:]]
    expected = tiny.expected_gradients(model, oracles.dense_loss(*tiny.logits_and_targets(model, rows), 0.1))
    filled = packed(Dataset.from_list(rows), 24)
    assert 1 < len(filled) < 5
    trainer, gradients = tiny.trained_gradients(tmp_path, model, filled, label_smoothing_factor=0.1, use_cache=True)
    assert trainer.uses_fused_loss
    tiny.assert_same_gradients(gradients, expected)


def test_plain_documents_are_trained_on_apart_and_measured_as_without_packing(chats, say):
    texts = ["b c d", "e f", "g b c d e"]
    for split in ("train", "test"):
        pd.DataFrame({"text": texts}).to_json(chats / f"{split}.jsonl", orient="records", lines=True)
    flags = f"--max_steps 1 --label_smoothing_factor 0 --validation_file {chats}/test.jsonl --overwrite_output_dir"
    plain, results = train(say, chats, flags), train(say, chats, f"{flags} --packing")
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in tiny.tokenizer()(texts).input_ids]
    alone = F.cross_entropy(*tiny.logits_and_targets(AutoModelForCausalLM.from_pretrained(chats / "base"), rows))
    assert results["train_loss"] == pytest.approx(alone.item(), rel=1e-5)
    assert results["before_nll"] == plain["before_nll"]


def test_a_model_that_mixes_packed_documents_is_refused():
    sizes = {"vocab_size": tiny.CLASSES, "hidden_size": 16, "num_hidden_layers": 2, "intermediate_size": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]}
    config = AutoConfig.for_model("lfm2", **sizes, **heads, initializer_range=0.3)
    with pytest.raises(InputError, match="see each other"):
        check_packing(AutoModelForCausalLM.from_config(config), tiny.tokenizer(), torch.device("cpu"))


def test_the_last_checkpoints_are_averaged(chats, say):
    with pytest.raises(SystemExit, match="this run of 30 steps saves 2"):
        train(say, chats, "--average_checkpoints 3 --save_strategy steps --save_steps 15")
    train(say, chats, "--average_checkpoints 3 --save_strategy steps --save_steps 5")
    parts = [load_file(chats / "run" / f"checkpoint-{step}" / "model.safetensors") for step in (20, 25, 30)]
    mean = {name: torch.stack([part[name] for part in parts]).mean(0) for name in parts[0]}
    torch.testing.assert_close(load_file(chats / "run" / "model.safetensors"), mean)
    assert not mean["lm_head.weight"].allclose(parts[-1]["lm_head.weight"])


@pytest.mark.parametrize("count", [0, 2])
def test_early_stopping_keeps_the_best_checkpoint(chats, say, count):
    other = (chats / "train.jsonl").read_text().replace("y z", "y x")
    (chats / "other.jsonl").write_text(other)
    flags = f"--validation_file {chats}/other.jsonl --eval_strategy steps --save_strategy steps --eval_steps 1"
    averaging = f"--average_checkpoints {count} --learning_rate 0.01 --label_smoothing_factor 0"
    results = train(say, chats, f"{flags} {averaging} --early_stopping_patience 2")
    log = json.loads((chats / "run" / "trainer_state.json").read_text())["log_history"]
    nlls = [entry["eval_nll"] for entry in log if "eval_nll" in entry]
    best = nlls.index(min(nlls)) + 1
    assert 2 <= best == len(nlls) - 2 < 28
    steps = range(best - max(count, 1) + 1, best + 1)
    heads = [load_file(chats / "run" / f"checkpoint-{step}" / "model.safetensors")["lm_head.weight"] for step in steps]
    torch.testing.assert_close(
        load_file(chats / "run" / "model.safetensors")["lm_head.weight"], sum(heads) / len(heads)
    )
    assert count or results["eval_nll"] == pytest.approx(min(nlls))
