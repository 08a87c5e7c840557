"""Put a normalised head into a classifier for as long as it trains. Whatever is saved is a stock model."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from accelerate.utils import send_to_device
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import TrainingArguments

from hf_calib.calibration.record import Record
from hf_calib.data.batching import in_batches
from hf_calib.data.models import device_of, in_its_precision
from hf_calib.data.source import Source, seeded
from hf_calib.errors import InputError
from hf_calib.modeling.behaviour import Alignment, without_labels
from hf_calib.modeling.head import trace
from hf_calib.modeling.trials import observing, overridden
from hf_calib.types import Batch, MutableBatch
from hf_calib.vision.head import NormalisedHead, cumulative_spectral_gradient
from hf_calib.vision.temperature import analytic_temperature

HEAD_NAME = "calibration/head.safetensors"
_MOST_CSG_ROWS, _ROWS_FOR_STATISTICS, _CSG_SIDE = {"pixels": 50_000, "model": 10_000}, 256, 32
_LEARNED = 0.9  # A head whose NLL is under this share of an even guess's has something to lose.
_FEWEST_ROWS_IF_LEARNED = 8  # The statistics of a smaller batch would scramble its logits.


class Sample(NamedTuple):
    """Some training rows, without augmentation."""

    features: Tensor
    labels: Tensor


class HeadStart(NamedTuple):
    """`origin` says what the temperature came from, and whether the head `keeps_logits` that it had learned."""

    temperature: float
    origin: MutableBatch
    state: dict[str, Tensor]


class HeadSwap:
    """The model's weights must be whole while this is made and started."""

    def __init__(self, model: nn.Module, args: TrainingArguments, source: Source) -> None:
        self._model, self._args = model, args
        self._name, self._layer = _foldable_head(model, self._inputs(source.first_batch()), args.head_norm)
        self.head = NormalisedHead(self._layer, 1.0, batch_norm=args.head_norm == "batch")
        self.origin: MutableBatch = {}

    def _inputs(self, batch: Batch) -> MutableBatch:
        return in_its_precision(self._model, send_to_device(without_labels(batch), device_of(self._model)))

    def start_for(self, source: Source, known: Sample | None) -> HeadStart:
        """`known` spares a pass through the model."""
        setting, layer = self._args.head_temperature, self._layer
        of_pixels = self._args.csg_features == "pixels" and "pixel_values" in source.first_batch()
        rows = _MOST_CSG_ROWS["model"] if setting == "auto" and not of_pixels else _ROWS_FOR_STATISTICS
        sample = known or self._sample(source, rows, of_pixels=False)
        origin: MutableBatch = {"width": layer.in_features, "classes": layer.out_features}
        if setting == "auto":
            points = self._sample(source, _MOST_CSG_ROWS["pixels"], of_pixels) if of_pixels else sample
            origin["csg"] = cumulative_spectral_gradient(*points)
            origin["csg_of"] = f"the {'pixels' if of_pixels else 'features'} of {len(points.labels):,} training rows"
        if setting in ("auto", "no_csg"):
            temperature = analytic_temperature(origin["width"], num_classes=origin["classes"], csg=origin.get("csg"))
        else:
            temperature = math.sqrt(layer.in_features) if setting == "sqrt" else float(setting)
        features = sample.features.to(layer.weight.device)
        with observing(layer):
            nll = F.cross_entropy(layer(features.to(layer.weight.dtype)).float().cpu(), sample.labels.long())
        origin["keeps_logits"] = bool(nll < _LEARNED * math.log(layer.out_features))
        self.head.temperature = temperature
        self.head.start_from(features, origin["keeps_logits"])
        return HeadStart(temperature, origin, {name: each.cpu() for name, each in self.head.state_dict().items()})

    def _sample(self, source: Source, most: int, of_pixels: bool) -> Sample:
        size = self._args.eval_batch_size
        if source.is_stream:
            stream = islice(source.dataset, most)
            groups: Any = iter(lambda: list(islice(stream, size)), [])
        else:
            chosen = np.sort(np.random.default_rng(0).permutation(len(source.dataset))[:most])
            groups = map(source.rows, in_batches(chosen, size))
        features, labels = [], []
        with (
            seeded(0),
            observing(self._model),
            self._layer.register_forward_pre_hook(lambda _, given: features.append(given[0].float().cpu().clone())),
        ):
            for batch in map(source.collate, groups):
                labels.append(Alignment().targets(batch).flatten())
                if of_pixels:
                    images = batch["pixel_values"].float()
                    height, width = (min(side, _CSG_SIDE) for side in images.shape[-2:])
                    features.append(F.adaptive_avg_pool2d(images, (height, width)).flatten(1))
                else:
                    self._model(**self._inputs(batch))
        return Sample(torch.cat(features), torch.cat(labels))

    def start(self, start: HeadStart) -> None:
        """Without a `state`, the weights are left to a checkpoint."""
        self.head.temperature, self.origin = start.temperature, start.origin
        if start.state:
            self.head.load_state_dict(start.state)
        if self.head.norm is not None and start.origin.get("keeps_logits"):
            self.head.norm.fewest_rows = _FEWEST_ROWS_IF_LEARNED

    def resume(self, checkpoint: Path) -> None:
        record = Record.load(checkpoint)
        assert record.head_temperature is not None
        self.start(HeadStart(record.head_temperature, record.task.get("head", {}), {}))

    def install(self) -> None:
        self._model.set_submodule(self._name, self.head.train(self._model.training))

    def remove(self) -> None:
        self._layer.load_state_dict(self.head.folded_state(self.head.state_dict()))
        self._model.set_submodule(self._name, self._layer)

    @contextmanager
    def folded(self) -> Iterator[None]:
        self.remove()
        try:
            yield
        finally:
            self.install()

    @contextmanager
    def folded_in(self, state: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """For a sharded model: its gathered `state` with the head folded, while the model looks like a stock one."""
        prefix, (parent, _, attribute) = f"{self._name}.", self._name.rpartition(".")
        folded = {prefix + name: values for name, values in self.head.folded_state(self._own_part(state)).items()}
        with overridden(self._model.get_submodule(parent), **{attribute: self._layer}):
            yield {name: values for name, values in state.items() if not name.startswith(prefix)} | folded

    def _own_part(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        prefix = f"{self._name}."
        return {name.removeprefix(prefix): values for name, values in state.items() if name.startswith(prefix)}

    def save(self, checkpoint: Path, gathered: Mapping[str, Tensor] | None = None) -> None:
        """The checkpoint's own weights have the folded head, which stock Transformers loads. This is what resumes."""
        (checkpoint / HEAD_NAME).parent.mkdir(exist_ok=True, parents=True)
        save_file(self.head.state_dict() if gathered is None else self._own_part(gathered), checkpoint / HEAD_NAME)

    def load(self, checkpoint: str | Path) -> None:
        self.head.load_state_dict(load_file(Path(checkpoint, HEAD_NAME)))


def _foldable_head(model: nn.Module, inputs: Batch, norm: str) -> tuple[str, nn.Linear]:
    """The linear layer whose output is the logits, unchanged."""
    normalised: list[Tensor] = []
    with ExitStack() as stack, observing(model):
        for module in (module for module in model.modules() if isinstance(module, nn.LayerNorm)):
            stack.enter_context(module.register_forward_hook(lambda layer, given, output: normalised.append(output)))
        traced = trace(model, inputs)
    refusal = f"head_temperature cannot be folded into the head of {type(model).__name__}"
    if (head := traced.plain_head) is None or traced.last_input is None:
        raise InputError(
            f"{refusal}: its logits are not the output of one linear layer, with one row for each example. "
            "Leave it unset."
        )
    name, layer, features = head.name, head.layer, traced.last_input
    if hasattr(model, "peft_config") and not layer.weight.requires_grad:
        raise InputError(f"{refusal}: the adapter neither trains nor saves it. Add it to modules_to_save.")
    if norm == "batch" and layer.bias is None:
        raise InputError(f"{refusal}: {name} has no bias to take up BatchNorm's shift. Use head_norm='none'.")
    last = normalised[-1] if normalised else features.new_empty(0)
    if norm == "layer" and not torch.equal(last[:, 0] if last.ndim == 3 else last, features):
        raise InputError(
            f"{refusal}: a LayerNorm does not fold, so head_norm='layer' needs a model whose own LayerNorm "
            "feeds its head."
        )
    return name, layer
