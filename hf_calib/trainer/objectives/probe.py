"""Learn from a few passes over a small batch how a model computes its loss. Its class name plays no part."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_calib.data.models import (
    attention_of,
    base_model,
    device_of,
    forward_arguments,
    in_its_precision,
    is_partitioned,
    is_seq2seq,
    is_sharded,
    with_decoder_inputs,
    with_documents_apart,
    without_wrappers,
)
from hf_calib.errors import InputError
from hf_calib.losses.smoothing import IGNORE_INDEX, are_distributions, check_labels, ruled_out, smoothed_cross_entropy
from hf_calib.modeling import ranks, sharding
from hf_calib.modeling.behaviour import Alignment, Behaviour, at_targets, own_loss_and_logits, without_labels
from hf_calib.modeling.capture import forward_replaced
from hf_calib.modeling.gpu_kernels import drop_hub_kernels_that_fail
from hf_calib.modeling.head import CannotFuse, LayerCall, Trace, fit_head, head_to_fuse, trace
from hf_calib.modeling.trials import Reference, shrunk, trial
from hf_calib.trainer.objectives.tokens import Step, TokenObjective
from hf_calib.trainer.setup import Setup
from hf_calib.types import Batch, ModelOutput, MutableBatch


class NotCrossEntropy(Exception):
    """The model's own loss is of another kind. The message says how."""


def probe(model: nn.Module, batch: Batch, why_unfused: str = "", compares_gradients: bool = True) -> Behaviour:
    """The cheapest way to reproduce the model's own loss and gradients. With `why_unfused`, fusing is not tried."""
    if (several := _several_labels(model, batch)) is not None:
        return several
    batch = with_documents_apart(model, _with_plain_labels(model, batch))
    batch, logits, traced, needs_labels = _first_pass(model, batch)
    head = None
    try:
        head = head_to_fuse(traced)
    except CannotFuse as reason:
        why_unfused = why_unfused or str(reason)
    if logits.ndim == 2:
        why_unfused = "it is a classifier, whose logits are small"
    given_labels, batch = batch["labels"], {**batch, "labels": _random_labels(model, batch, logits)}
    alignment = _find_alignment(model, batch, head)
    has_own_loss = alignment is not None
    plain = Behaviour(
        logits.shape[-1],
        alignment or _guess_alignment(batch, given_labels),
        why_unfused=why_unfused,
        one_label_per_row=logits.ndim == 2,
    )
    labelled = replace(plain, needs_labels=True, why_unfused="its loss has a part that it computes only from labels")
    if needs_labels:
        return labelled

    def loss_under(behaviour: Behaviour) -> Tensor:
        terms, _ = TokenObjective(model, behaviour).terms(model, batch, Step(0.0))
        return terms.loss / terms.targets

    weights: dict[str, float] = {}
    own_loss = (lambda: _own_loss(model(**batch), weights)) if has_own_loss else partial(loss_under, plain)
    reference = Reference(model, own_loss, head.dtype if head else logits.dtype, logits, compares_gradients)
    plain = replace(plain, auxiliary_weights=weights)
    if head and not why_unfused:
        try:
            fused = replace(plain, head=fit_head(model, without_labels(batch), head, plain.num_classes))
            difference = reference.first_difference(partial(loss_under, fused))
            if difference is None:
                return fused
            raise CannotFuse(f"fusing would change {difference}")
        except CannotFuse as reason:
            plain = replace(plain, why_unfused=str(reason))
        except Exception as error:  # The model's own code met logits of a shape that it does not expect.
            plain = replace(plain, why_unfused=f"it cannot go on without its full logits ({error!r:.120})")
    try:
        return plain if reference.first_difference(partial(loss_under, plain)) is None else labelled
    except (KeyError, AttributeError):  # It returns its auxiliary loss only when it is given labels.
        return labelled


def _several_labels(model: nn.Module, batch: Batch) -> Behaviour | None:
    """For a model whose own loss is the binary cross-entropy of each of a row's labels."""
    labels, problem_type = batch.get("labels"), getattr(getattr(model, "config", None), "problem_type", None)
    if not isinstance(labels, Tensor) or labels.ndim != 2 or "labels" not in forward_arguments(model):
        return None
    is_unsaid = problem_type is None and labels.is_floating_point() and not are_distributions(labels)
    if not (problem_type == "multi_label_classification" or is_unsaid) or labels.min() < 0 or labels.max() > 1:
        return None
    with trial(model):
        own_loss, logits = own_loss_and_logits(model(**{**batch, "labels": labels.float()}))
    if own_loss is None or logits is None or logits.shape != labels.shape:
        return None
    expected = F.binary_cross_entropy_with_logits(logits.float(), labels.float().to(logits.device))
    if not torch.isclose(own_loss.float().mean(), expected, rtol=max(1e-5, 4 * torch.finfo(logits.dtype).eps)):
        return None
    return Behaviour(2, Alignment(several_labels=True), why_unfused="its logits are small", one_label_per_row=True)


def _with_plain_labels(model: nn.Module, batch: Batch) -> MutableBatch:
    labels = batch.get("labels", batch.get("shift_labels"))
    problem_type = getattr(getattr(model, "config", None), "problem_type", None)
    if not isinstance(labels, Tensor):
        raise NotCrossEntropy(f"its batches have no tensor named labels, only {sorted(batch)}")
    if labels.is_floating_point() and labels.ndim == 2 and labels.shape[1] > 1 and are_distributions(labels):
        labels = labels.argmax(1)
    if labels.is_floating_point() or problem_type in ("regression", "multi_label_classification"):
        raise NotCrossEntropy("it is a regression model, its labels are not whole numbers, or its loss is its own")
    return with_decoder_inputs(model, {**without_labels(batch), "labels": labels.long()})


def _first_pass(model: nn.Module, batch: MutableBatch) -> tuple[MutableBatch, Tensor, Trace, bool]:
    """The smallest batch that the model accepts, its logits and their trace, and whether it insisted on labels."""
    attempts = [(shrunk(batch), False), (batch, False), (batch, True)]
    for number, (candidate, with_labels) in enumerate(attempts, 1):
        try:
            with trial(model):
                traced = trace(model, candidate if with_labels else without_labels(candidate))
            break
        except Exception:
            if number == len(attempts):
                raise
    if not isinstance(logits := traced.logits, Tensor) or logits.shape[-1] < 2:
        raise NotCrossEntropy("it returns no logits over two or more classes")
    try:
        at_targets(logits, candidate["labels"])
    except InputError as error:
        raise NotCrossEntropy(f"it does not give one prediction for each label. {error}".rstrip(".")) from None
    return candidate, logits, traced, with_labels


def _random_labels(model: nn.Module, batch: Batch, logits: Tensor) -> Tensor:
    """Labels at every attended position: the real ones may all be masked, or lie outside the vocabulary."""
    labels, mask = batch["labels"], batch.get("attention_mask")
    possible = (~ruled_out(logits).flatten(0, -2).any(0)).nonzero()[:, 0].cpu()
    # Some losses ignore the padding id, which is one of the first few or the last.
    possible = possible[4:-1] if len(possible) > 8 else possible
    picks = torch.randint(len(possible), labels.shape, generator=torch.Generator().manual_seed(0))
    labels = possible[picks].to(labels.device)
    if isinstance(mask, Tensor) and mask.shape == labels.shape and not is_seq2seq(model):
        unattended = mask == 0
        # A few models skip the label that follows padding, too.
        unattended[..., 1:] |= unattended[..., :-1].clone()
        return labels.masked_fill(unattended, IGNORE_INDEX)
    return labels


def _find_alignment(model: nn.Module, batch: MutableBatch, head: LayerCall | None) -> Alignment | None:
    """The alignment under which the model's own loss less the cross-entropy does not depend on the labels.

    None if the model has no loss of its own.
    """
    if "labels" not in forward_arguments(model):
        return None

    def own_loss_for(labels: Tensor) -> tuple[Any, Any, Tensor]:
        def spread_logits(hidden: Tensor) -> Tensor:
            assert head is not None
            made_up = 3 * torch.randn(*hidden.shape[:-1], head.layer.out_features)
            return made_up.to(hidden.device)

        with trial(model), forward_replaced(head.layer, spread_logits) if head else nullcontext():
            return *own_loss_and_logits(model(**{**batch, "labels": labels})), labels

    own_loss, logits, labels = first = own_loss_for(batch["labels"])
    if own_loss is None:
        return None
    if logits is None or logits.ndim < 2:
        raise NotCrossEntropy("it returns no logits beside its loss")
    # The likeliest labels lower an unshifted loss sharply, and another first label moves any loss that counts it.
    likeliest = at_targets(logits, labels).argmax(-1).masked_fill(labels == IGNORE_INDEX, IGNORE_INDEX)
    other_first = labels.clone()
    other_first[..., 0] = torch.where(labels[..., 0] == IGNORE_INDEX, IGNORE_INDEX, labels.amax(-1))
    passes = [first, own_loss_for(likeliest), own_loss_for(other_first)]

    def spread(alignment: Alignment) -> float:
        rests = []
        for own_loss, logits, labels in passes:
            targets = alignment.targets({"labels": labels})
            rests.append(own_loss.mean() - smoothed_cross_entropy(at_targets(logits, targets), targets, smoothing=0))
        return float((torch.stack(rests).max() - torch.stack(rests).min()).nan_to_num(torch.inf))

    candidates = [Alignment()]
    if labels.ndim > 1:
        candidates.append(Alignment(shifts=True))
        if logits.ndim > 2 and logits.shape[-2] > labels.shape[-1]:
            candidates.append(Alignment(shifts=True, predicts_first_label=True))
    best = min(candidates, key=spread)
    if spread(best) > max(1e-4, 4 * torch.finfo(own_loss.dtype).eps) * max(1.0, abs(float(own_loss.mean()))):
        raise NotCrossEntropy("its own loss is not the mean cross-entropy of its logits")
    return best


def _guess_alignment(batch: Batch, labels: Tensor) -> Alignment:
    """With no loss to observe, labels that repeat the input are shifted: otherwise there is nothing to learn."""
    return Alignment(shifts=repeats_input({**batch, "labels": labels}))


def repeats_input(batch: Batch) -> bool:
    labels, inputs = batch["labels"], batch.get("input_ids")
    if not isinstance(inputs, Tensor) or inputs.shape != labels.shape or "decoder_input_ids" in batch:
        return False
    real = labels != IGNORE_INDEX
    return bool(real.any() and (labels == inputs)[real].all())


def _own_loss(outputs: ModelOutput, weights: dict[str, float]) -> Tensor:
    """The model's loss. `weights` receives its derivative with respect to each other loss among the outputs."""
    loss = own_loss_and_logits(outputs)[0]
    assert loss is not None
    for name, term in outputs.items() if isinstance(outputs, Mapping) else ():
        if name.endswith("_loss") and isinstance(term, Tensor) and term.ndim == 0 and term.requires_grad:
            weight = torch.autograd.grad(loss.mean(), term, retain_graph=True, allow_unused=True)[0]
            if weight:
                weights[name] = float(weight)
    return loss.mean()


def probed(setup: Setup, batch: Batch, why_unfused: str) -> Behaviour | str:
    """The model's behaviour, or why its loss is no cross-entropy."""
    model, device, has_engine = without_wrappers(setup.model), setup.args.device, setup.has_engine
    # A backward pass would need weights that are gone by then, or set off DeepSpeed's own bookkeeping.
    is_offloaded = any(parameter.is_meta for parameter in model.parameters())
    compares_gradients = not (is_partitioned(model) or has_engine or is_offloaded)
    drop_hub_kernels_that_fail(model)

    def attempt() -> Behaviour | str:
        try:
            inputs = in_its_precision(model, send_to_device(dict(batch), device_of(model)))
            return probe(model, inputs, why_unfused, compares_gradients)
        except NotCrossEntropy as reason:
            return str(reason)
        except IndexError:
            # Labels reach an embedding as the input or as the decoder's input, where a bad one fails obscurely.
            config = model.config.get_text_config(decoder=True)
            check_labels(batch["labels"], config.vocab_size)
            check_labels(batch["input_ids"], config.vocab_size)
            raise

    def run() -> Behaviour | str:
        if setup.is_fsdp_enabled and device_of(model).type != device.type and sharding.fits_whole(model, device):
            with suppress(torch.OutOfMemoryError), _as_in_training(model, device, setup.accelerator.mixed_precision):
                return attempt()
        try:
            with _plain_attention(model) if device_of(model).type != device.type else nullcontext():
                return attempt()  # In the weights' own precision, which shows the smallest difference.
        except (InputError, torch.OutOfMemoryError):
            raise
        except Exception:
            if device_of(model).type == device.type and setup.accelerator.mixed_precision == "no":
                raise
        with _as_in_training(model, device, setup.accelerator.mixed_precision):
            return attempt()

    # Before FSDP shards a model, only the first rank may hold its weights. Afterwards, a pass needs all ranks.
    if is_partitioned(model) and not has_engine:
        with sharding.without_engine(model, device):
            return run()
    return run() if is_sharded(model) else ranks.from_main(run)


@contextmanager
def _plain_attention(model: PreTrainedModel) -> Iterator[None]:
    """Flash attention has no kernel for the host, where a model waits that may be too large for one device."""
    model = base_model(model)
    with ExitStack() as stack:
        chosen = attention_of(getattr(model, "config", None))
        if chosen not in (None, "eager", "sdpa"):
            with suppress(ValueError):
                model.set_attn_implementation("eager")
                stack.callback(model.set_attn_implementation, chosen)
        yield


@contextmanager
def _as_in_training(model: PreTrainedModel, device: torch.device, mixed_precision: str) -> Iterator[None]:
    """On the device, and under autocast."""
    home, dtype = device_of(model), {"bf16": torch.bfloat16, "fp16": torch.float16}.get(mixed_precision)
    with ExitStack() as stack:
        if home.type != device.type:
            stack.callback(model.to, home)
            model.to(device)
            drop_hub_kernels_that_fail(model)
        # A cached cast from a pass without gradients would be used again by one that needs them.
        stack.enter_context(torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False))
        yield
