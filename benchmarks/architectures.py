"""Probe a tiny configuration of every LM class in Transformers, and check the result against plain PyTorch.

    python benchmarks/architectures.py [FAMILY ...]

The check shares nothing with the probe: it takes other inputs, larger weights, smoothing toward a random prior, and
compares every gradient in full.
"""

import sys
import warnings
from collections import Counter
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto

from hf_calib.trainer.objectives.probe import NotCrossEntropy, probe
from hf_calib.trainer.objectives.tokens import Step, TokenObjective

KINDS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
}
VOCABULARY, MOST_PARAMETERS, SMOOTHING = 131, 30_000_000, 0.2
_SIZES = {
    VOCABULARY: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size vocab_size_per_layer_input",
    32: "hidden_size d_model n_embd embed_dim emb_dim dim embedding_size embedding_dim word_embed_proj_dim d_embed "
    "hidden_dim input_embedding_size output_embedding_size cross_attention_hidden_size attention_hidden_size lru_width",
    48: "intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size d_inner dff dim_ff "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "expert_ffn_hidden_size dense_intermediate_size",
    4: "num_attention_heads n_head n_heads num_heads num_key_value_heads num_kv_heads encoder_attention_heads "
    "decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts rotary_dim linear_num_key_heads linear_num_value_heads",
    8: "head_dim d_kv d_head dim_head kv_channels kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim "
    "v_head_dim "
    "hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim mamba_d_state mamba_chunk_size "
    "mamba_n_heads",
    2: "num_experts_per_tok moe_topk moe_k",
    1: "n_group topk_group",
}
SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
NEEDED = ("vocab_size", "head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")
DEPTHS = (
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers depth"
)


def tiny_settings(config: Any, depth: int | None, narrow: bool) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = {"model_type": value.model_type, **tiny_settings(value, depth, narrow)}
        elif (
            name in SMALL and (narrow or "vocab" in name) and (type(value) is int or (value is None and name in NEEDED))
        ):
            settings[name] = SMALL[name]
        elif type(value) is int and name in DEPTHS.split() and depth:
            settings[name] = min(value, depth)
        elif name.endswith(("_token_id", "_token_index")) and (
            value is not None or name.startswith(("pad", "decoder"))
        ):
            settings[name] = (
                VOCABULARY - 1 if name.startswith(("image", "video", "audio")) else int(name.startswith("eos"))
            )
        elif name == "output_router_logits":
            settings[name] = True
    if getattr(config, "is_encoder_decoder", False):
        settings["decoder_start_token_id"] = 0
    return settings


def batch_for(kind: str, seed: int) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    tokens, labels = torch.randint(5, VOCABULARY - 5, (2, 2, 12), generator=generator)
    mask = torch.arange(12) < torch.tensor([[12], [9]])
    labels = (tokens if kind == "causal" else labels).masked_fill(~mask, -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def build(kind: str, family: str) -> Any:
    """None if no shrunken configuration runs forward and backward in the stock code."""
    names = KINDS[kind][family]
    for depth, narrow in ((2, True), (4, True), (None, True), (1, False)):
        with suppress(Exception):
            model_class = getattr(transformers, names if isinstance(names, str) else names[0])
            config = model_class.config_class(**tiny_settings(model_class.config_class(), depth, narrow))
            config.use_cache = False
            with torch.device("meta"):
                if model_class(config).num_parameters() > MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = model_class(config).float().train()
            outputs = model(**batch_for(kind, 0))
            outputs.loss.backward()
            if outputs.loss.isfinite() and all(
                each.grad is None or each.grad.isfinite().all() for each in model.parameters()
            ):
                model.zero_grad()
                return model
    return None


def gradient_error(model: Any, kind: str, objective: TokenObjective) -> float:
    """The worst relative error of the loss or a gradient, against the model's own loss with dense smoothing."""
    batch, prior = batch_for(kind, 1), objective.prior
    stock_batch = dict(batch)
    if kind == "seq2seq" and hasattr(model, "prepare_decoder_input_ids_from_labels"):
        # As the stock collator does. Without them FSMT feeds the source to its decoder.
        stock_batch["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(batch["labels"].clone())
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    torch.manual_seed(1)
    outputs = model(**stock_batch)
    logits, labels = outputs.logits.double(), batch["labels"]
    aligned = [(logits, labels), (logits[:, :-1], labels[:, 1:])]
    plain = [F.cross_entropy(each.flatten(0, 1), targets.flatten()) for each, targets in aligned]
    # Whichever alignment the model's own loss follows, its gradient singles out those labels.
    pull = torch.autograd.grad(outputs.loss, outputs.logits, retain_graph=True, allow_unused=True)[0]
    if pull is None:
        shifted = abs(plain[1] - outputs.loss) < abs(plain[0] - outputs.loss)
    else:
        shifted = pull[0, :-1].gather(1, labels[0, 1:, None]).sum() < pull[0, :-1].gather(1, labels[0, :-1, None]).sum()
    logits, labels = aligned[int(shifted)]
    logits, labels = logits[labels != -100], labels[labels != -100]
    possible = prior * (logits[0] > -1e30)
    target = (1 - SMOOTHING) * F.one_hot(labels, len(prior)) + SMOOTHING * possible / possible.sum()
    expected = outputs.loss - plain[int(shifted)] + F.cross_entropy(logits.clamp_min(-1e30), target)
    wanted = torch.autograd.grad(expected, parameters, materialize_grads=True)
    for buffer, value in buffers:
        buffer.data.copy_(value)
    torch.manual_seed(1)
    terms, _ = objective.terms(model, batch, Step(SMOOTHING))
    loss = terms.loss / terms.targets
    found = torch.autograd.grad(loss, parameters, materialize_grads=True)
    noise = 1e-3 * max(each.norm() for each in wanted)
    errors = [(ours - theirs).norm() / (theirs.norm() + noise) for ours, theirs in zip(found, wanted, strict=True)]
    return float(torch.stack([*errors, (loss / expected - 1).abs().detach().float()]).max().nan_to_num(torch.inf))


def examine(kind: str, family: str) -> tuple[str, str]:
    """The outcome, and a remark."""
    model = build(kind, family)
    if model is None:
        return "does not build", ""
    try:
        behaviour = probe(model, batch_for(kind, 0))
    except NotCrossEntropy as reason:
        return "keeps its own loss", str(reason)
    with torch.no_grad():
        # As training would: logits grow large enough to meet a cap, and biases leave zero.
        for name, parameter in model.named_parameters():
            if VOCABULARY in parameter.shape or name.endswith("head.bias"):
                parameter.add_(0.5 * torch.randn_like(parameter))
    objective = TokenObjective(model, behaviour, torch.rand(behaviour.num_classes, dtype=torch.float64).softmax(0))
    error = gradient_error(model, kind, objective)
    if error > 1e-3:
        return "WRONG", f"relative error {error:.2g}"
    return ("fused", "") if objective.is_fused else ("unfused", behaviour.why_unfused)


def main(families: list[str]) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    outcomes: Counter[str] = Counter()
    for kind, family in ((kind, family) for kind, names in KINDS.items() for family in names):
        if not families or family in families:
            try:
                outcome, remark = examine(kind, family)
            except Exception as error:
                outcome, remark = "FAILED", repr(error)[:200]
            outcomes[outcome] += 1
            print(f"{kind:8} {family:28} {outcome} {remark}", flush=True)
    built = outcomes.total() - outcomes["does not build"]
    print(
        f"\n{dict(outcomes)}\n{outcomes['fused']} of the {built} that build run fused: "
        f"{outcomes['fused'] / max(1, built):.1%}"
    )
    sys.exit(bool(outcomes["WRONG"] or outcomes["FAILED"]))


if __name__ == "__main__":
    main(sys.argv[1:])
