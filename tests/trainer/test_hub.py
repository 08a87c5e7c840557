import json
import re
import subprocess
import sys

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoModelForSeq2SeqLM

from tests import tiny
from tests.hub_server import TOKEN


def pushing(folder, model=None, **settings):
    objective = {"label_smoothing_factor": 0.1, "smoothing_prior": "unigram", "max_steps": 4, "learning_rate": 0.01}
    destination = {"push_to_hub": True, "hub_model_id": "me/tiny"}
    return tiny.trainer(
        folder, model or tiny.model("t5"), tiny.rows("t5"), tiny.rows("t5"), **objective | destination | settings
    )


def test_round_trip_without_this_library(tmp_path, hub):
    tiny.model("t5").save_pretrained(tmp_path / "base")
    trainer = pushing(tmp_path / "run", AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "base"), hub_token=TOKEN)
    trainer.train()
    metrics = trainer.evaluate()
    trainer.save_state()
    (tmp_path / "run" / "test_predictions.parquet").touch()
    trainer.push_to_hub()
    assert set(hub.files) == {
        *("config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"),
        *("README.md", "reliability.png", "calibration.json"),
    }
    assert not any(secret.encode() in content for secret in (TOKEN, str(tmp_path)) for content in hub.files.values())
    card = ModelCard(hub.files["README.md"].decode())
    listed = {result.metric_type: result.metric_value for result in card.data.eval_results}
    assert listed == {
        name: metrics[f"eval_{name}"]
        for name in ("nll", "perplexity", "accuracy", "confidence", "ece", "brier", "entropy")
    }
    assert re.search(rf"Smoothed loss.*{metrics['eval_loss']:.4f}", card.text)
    assert "| 0.1 |" in card.text
    assert "unigram" in card.text
    snippet = re.search("```python\n(.*?)```", card.text, re.DOTALL)[1]
    script = (
        f"import sys, torch\nsys.modules['hf_calib'] = None\n{snippet}\ntokens = torch.tensor([[4, 5, 1]])\n"
        "print(model(tokens, decoder_input_ids=tokens).logits.tolist())"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    tokens = torch.tensor([[4, 5, 1]])
    expected = trainer.model.eval()(tokens, decoder_input_ids=tokens).logits
    torch.testing.assert_close(torch.tensor(json.loads(done.stdout.splitlines()[-1])), expected)


@pytest.mark.parametrize("strategy", ["every_save", "checkpoint"])
def test_checkpoints_are_pushed(tmp_path, hub, strategy):
    settings = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1, "hub_always_push": True}
    pushing(tmp_path / "run", hub_strategy=strategy, **settings).train()
    assert len(hub.commits) == (4 if strategy == "checkpoint" else 2)
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["checkpoint-4"]
    checkpoint = tmp_path / "run" / "checkpoint-4"
    assert hub.files["model.safetensors"] == (checkpoint / "model.safetensors").read_bytes()
    local = json.loads((checkpoint / "calibration.json").read_text())
    assert local["prior_file"]
    assert json.loads(hub.files["calibration.json"]) == local | {"prior_file": None}
    assert "optimizer.pt" not in hub.files
    assert ("last-checkpoint/optimizer.pt" in hub.files) == (strategy == "checkpoint")


def test_a_missing_or_refused_token_is_reported_before_training(tmp_path, hub, monkeypatch):
    with pytest.raises(ValueError, match=r"refused the token for me/tiny.*hf auth login"):
        pushing(tmp_path, hub_token="hf_wrong")
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(ValueError, match=r"none was found.*hf auth login"):
        pushing(tmp_path)


def test_a_failed_push_leaves_the_model_and_can_be_retried(tmp_path, hub, caplog):
    trainer, hub.refuses_commits = pushing(tmp_path / "run", save_strategy="steps", smoothing_prior="uniform"), True
    trainer.train()
    with pytest.raises(OSError, match=r"push to me/tiny failed.*whole in .*hf upload me/tiny"):
        trainer.push_to_hub()
    assert "Could not push checkpoint-4" in caplog.text
    torch.testing.assert_close(
        AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "run").state_dict(), trainer.model.state_dict()
    )
    hub.refuses_commits = False
    trainer.push_to_hub()
    assert "model.safetensors" in hub.files
