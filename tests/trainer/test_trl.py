import random
import warnings
from dataclasses import dataclass

import pandas as pd
import pytest
import transformers
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from hf_calib import CalibArguments, CalibMixin
from hf_calib.errors import InputError
from tests import oracles, tiny

MARKED = (
    "{% for turn in messages %}{{ turn.role[0] }} {% if turn.role == 'assistant' %}{% generation %}{{ turn.content }} "
    "</s> {% endgeneration %}{% else %}{{ turn.content }} </s> {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}a {% endif %}"
)


class Mine(CalibMixin, SFTTrainer):
    pass


@dataclass
class Config(CalibArguments, SFTConfig):
    pass


def chats(count=7):
    draw = random.Random(0)

    def turn(role):
        return {"role": role, "content": " ".join(draw.choices("bcdefgh", k=draw.randint(1, 4)))}

    return Dataset.from_dict({"messages": [[turn("user"), turn("assistant")] for _ in range(count)]})


def trainer_for(folder, model, kind=SFTConfig, callbacks=None, **settings):
    usual = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "assistant_only_loss": True, "max_length": 30}
    args = kind(str(folder), label_smoothing_factor=0.1, **usual | settings)
    tokenizer = tiny.tokenizer(chat_template=MARKED)
    return Mine(
        model, args, train_dataset=chats(), eval_dataset=chats(), processing_class=tokenizer, callbacks=callbacks
    )


def one_by_one(model):
    tokenizer, rows = tiny.tokenizer(), []
    for question, answer in chats()["messages"]:
        prompt, written = tokenizer([f"u {question['content']} </s> a", answer["content"]]).input_ids
        rows.append({"input_ids": prompt[:-1] + written, "labels": [-100] * len(prompt[:-1]) + written})
    return tiny.logits_and_targets(model, rows)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"packing": True},
        {"packing": True, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 7},
        {"padding_free": True, "max_length": None},
    ],
    ids=["padded", "packed", "packed and accumulated", "padding-free"],
)
def test_gradients_equal_the_dense_oracle(tmp_path, settings):
    model, seen = tiny.model("llama"), {}
    expected = tiny.expected_gradients(model, oracles.dense_loss(*one_by_one(model), 0.1))

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            seen.update(tiny.gradients(model))

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*label_smoothing_factor")
        trainer = trainer_for(tmp_path, model, callbacks=[Watch()], **tiny.ONE_SGD_STEP, **settings)
    trainer.train()
    assert trainer.uses_fused_loss
    tiny.assert_same_gradients(seen, expected)


@pytest.mark.parametrize("rows_at_once", [1, 2])
def test_steering_checkpoints_and_a_report_on_packed_rows(tmp_path, rows_at_once):
    settings = {"smoothing_schedule": "auto", "smoothing_prior": "unigram", "per_device_eval_batch_size": rows_at_once}
    trainer = trainer_for(tmp_path, tiny.model("llama"), Config, packing=True, max_steps=4, save_steps=2, **settings)
    trainer.train()
    results = trainer.save_report()
    logits, targets = one_by_one(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert results["eval_nll"] == pytest.approx(oracles.dense_loss(logits, targets, 0.0).item(), rel=1e-5)
    stored = pd.read_parquet(tmp_path / "validation_predictions.parquet")
    assert [list(labels) for labels in stored.token_label] == [
        [label for label in row["labels"] if label != -100] for row in trainer.eval_dataset
    ]
    assert (tmp_path / "checkpoint-4" / "calibration.json").exists()


def test_what_would_be_dropped_of_the_other_loss_is_refused(tmp_path):
    with pytest.raises(InputError, match="loss_type is 'dft'"):
        trainer_for(tmp_path, tiny.model("llama"), loss_type="dft")
    with pytest.raises(InputError, match=r"output_router_logits=True and router_aux_loss_coef=0\.5"):
        trainer_for(tmp_path, tiny.model("mixtral", output_router_logits=False))
