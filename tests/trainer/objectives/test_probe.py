import random

import numpy as np
import pytest
import torch
import transformers

from benchmarks.architectures import examine
from hf_calib import CalibCollator
from hf_calib.trainer.objectives.probe import probe
from tests import tiny


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        *(
            ("causal", family)
            for family in ("llama", "gpt2", "gemma2", "cohere", "granite", "hyperclovax", "opt", "phi")
        ),
        *(("causal", family) for family in ("qwen3_moe", "mixtral", "mamba", "bloom", "bart", "whisper", "xlnet")),
        *(("seq2seq", family) for family in ("t5", "mbart", "marian", "m2m_100", "pegasus")),
        *(("masked", family) for family in ("bert", "esm", "modernbert", "roberta")),
    ],
)
def test_varied_families_run_fused_with_exact_gradients(kind, family):
    assert examine(kind, family) == ("fused", "")


class Altered(transformers.LlamaForCausalLM):
    """Llama, with `alter` applied to its logits."""

    def __init__(self, alter):
        super().__init__(tiny.config("llama"))
        self.alter, self.gain = alter, torch.nn.Parameter(torch.ones(()))

    def forward(self, input_ids, attention_mask=None, labels=None):
        logits = self.alter(self, super().forward(input_ids, attention_mask).logits)
        loss = None if labels is None else self.loss_function(logits, labels, logits.shape[-1])
        return transformers.modeling_outputs.CausalLMOutput(loss, logits)


def batch_of(model, family="llama"):
    return CalibCollator(tiny.tokenizer(), model)(tiny.rows(family))


@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (lambda model, logits: logits.clamp(-5, 5), "more than a scale"),
        (lambda model, logits: logits * model.gain, "trainable parameters act after"),
        (lambda model, logits: logits + logits.roll(1, 1), "would change"),
        (lambda model, logits: logits * torch.linspace(1, 2, tiny.CLASSES), "more than a scale"),
    ],
)
def test_what_cannot_be_fused_says_why(tmp_path, caplog, alter, reason):
    model, rows = Altered(alter), tiny.rows("llama")
    trainer = tiny.trainer(tmp_path, model)
    assert trainer.evaluate(rows)["eval_nll"] == pytest.approx(model(**batch_of(model)).loss.item(), rel=1e-5)
    assert not trainer.uses_fused_loss
    assert reason in caplog.text
    with pytest.raises(ValueError, match=reason):
        tiny.trainer(tmp_path, model, fused_loss=True).evaluate(rows)


@pytest.mark.parametrize(
    "alter",
    [
        lambda model, logits: logits[..., :-2],
        lambda model, logits: logits.index_fill(-1, torch.tensor([2, 3]), -torch.inf),
        lambda model, logits: 2 * (3 * logits / 2).tanh() + torch.arange(tiny.CLASSES),
    ],
    ids=["crop", "mask", "scale, cap and bias"],
)
def test_fused_and_unfused_agree_after_the_head(tmp_path, alter):
    runs = []
    for fused in (True, False):
        torch.manual_seed(0)
        runs.append(
            tiny.trained_gradients(
                tmp_path, Altered(alter), tiny.rows("llama"), label_smoothing_factor=0.2, fused_loss=fused
            )
        )
    tiny.assert_same_gradients(runs[0][1], runs[1][1])
    fused, unfused = (trainer.evaluate(tiny.rows("llama"))["eval_loss"] for trainer, _ in runs)
    assert fused == pytest.approx(unfused, rel=1e-5)
    assert fused < 100


def test_a_loss_of_another_kind_is_not_smoothed(tmp_path):
    model = tiny.model("llama")
    model.loss_function = lambda logits, labels, *args, **kwargs: (logits.mean(-1) - labels).square().mean()
    with pytest.raises(ValueError, match="not the mean cross-entropy"):
        tiny.trainer(tmp_path, model, tiny.rows("llama"), label_smoothing_factor=0.1).train()


def state_of(model):
    tensors = (
        {name: value.clone() for name, value in model.state_dict().items()}
        | tiny.gradients(model)
        | {"rng": torch.get_rng_state()}
    )
    modules = [(module.training, "forward" in vars(module), len(module._forward_hooks)) for module in model.modules()]
    hooks = [len(each._post_accumulate_grad_hooks or ()) for each in model.parameters()]
    return (
        {name: value.tolist() for name, value in tensors.items()},
        modules,
        hooks,
        random.getstate(),
        np.random.get_state()[1].tolist(),
    )


@pytest.mark.parametrize("passes_before_failing", [1, 4, 7, 8, 100])
def test_the_probe_leaves_no_trace(passes_before_failing):
    def count_and_fail(model, logits):
        model.seen += 1
        passes.append(random.random() + np.random.rand() + torch.rand(()))
        if len(passes) > passes_before_failing:
            raise KeyboardInterrupt
        return logits

    model, passes = Altered(count_and_fail), []
    model.seen = torch.nn.Buffer(torch.zeros(()))
    model(**batch_of(model)).loss.backward()
    model.model.eval()
    before = state_of(model)
    try:
        assert probe(model, batch_of(model)).head
    except KeyboardInterrupt:
        assert passes_before_failing < 100
    assert state_of(model) == before


def test_the_model_is_unchanged_after_a_failed_step(tmp_path):
    model = tiny.model("llama")
    trainer = tiny.trainer(tmp_path, model, tiny.rows("llama"))
    trainer.evaluate(tiny.rows("llama"))
    model.model.norm.register_forward_hook(lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_bias_that_changes_after_the_probe_is_noticed(tmp_path):
    model, rows = tiny.model("bart"), tiny.rows("bart")
    trainer = tiny.trainer(tmp_path, model)
    trainer.evaluate(rows)
    model.final_logits_bias[0, 5] += 3
    with pytest.raises(RuntimeError, match="no longer treats its logits"):
        trainer.evaluate(rows)


def test_a_head_that_is_skipped_gives_the_exact_unfused_loss(tmp_path, caplog):
    class Skips(transformers.LlamaForCausalLM):
        skips = False

        def forward(self, input_ids, attention_mask=None, labels=None):
            if not self.skips:
                return super().forward(input_ids, attention_mask, labels=labels)
            return {"logits": self.model(input_ids, attention_mask)[0] @ self.lm_head.weight.T}

    trainer, rows = tiny.trainer(tmp_path, Skips(tiny.config("llama"))), tiny.rows("llama")
    fused = trainer.evaluate(rows)["eval_nll"]
    trainer.model.skips = True
    assert trainer.evaluate(rows)["eval_nll"] == pytest.approx(fused, rel=1e-6)
    assert "went past its output layer" in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_pretrained_gpt2_is_fused_although_its_large_logits_round_badly(real_data, dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2", dtype=dtype)
    text = (real_data / "wikitext2" / "test.txt").read_text("utf-8")[:600]
    ids = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")(text, return_tensors="pt").input_ids
    ids = ids[0, :32].view(2, 16)
    assert probe(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}).why_unfused == ""


@pytest.mark.parametrize(("dtype", "shared_part"), [(torch.float32, 50), (torch.bfloat16, 0)])
def test_the_allowance_for_rounding_lets_no_wrong_gradient_through(dtype, shared_part):
    # The same logits, but a gradient that is half as large again wherever there is a sequence of them.
    model = Altered(lambda model, logits: logits + 0.5 * (logits.shape[1] > 1) * (logits - logits.detach()))
    model.lm_head = torch.nn.Linear(model.config.hidden_size, tiny.CLASSES, bias=False)
    with torch.no_grad():
        model.lm_head.weight += shared_part * torch.randn(model.config.hidden_size)
    assert "would change the gradient" in probe(model.to(dtype), batch_of(model)).why_unfused
