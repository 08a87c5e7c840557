"""Put a normalised head into a classifier for as long as it trains. At all other times the model is a stock one."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accelerate.utils import send_to_device
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from hf_calib.calibration.record import Record
from hf_calib.data.batching import in_batches
from hf_calib.data.source import Source, seeded
from hf_calib.errors import InputError
from hf_calib.modeling.behaviour import Alignment, without_labels
from hf_calib.modeling.head import trace
from hf_calib.modeling.trials import observing
from hf_calib.vision.csg import cumulative_spectral_gradient
from hf_calib.vision.head import NormalisedHead, analytic_temperature

logger = logging.getLogger(__name__)

HEAD_NAME = "calibration/head.safetensors"
_MOST_CSG_ROWS = {"pixels": 50_000, "model": 10_000}
_CSG_SIDE, _ROWS_AT_ONCE = 32, 64


class HeadSwap:
    """`agree` computes a value once, and gives it to every rank."""

    def __init__(
        self, model: nn.Module, args: Any, source: Source, checkpoint: Path | None, agree: Callable[[Any], Any]
    ) -> None:
        self.model = model
        batch = send_to_device(dict(source.first_batch()), args.device)
        self._name, self._layer = _foldable_head(model, without_labels(batch), args.head_norm)
        if checkpoint is None:
            temperature = agree(lambda: self._temperature(args, source, "pixel_values" in batch))
        else:
            temperature = Record.load(checkpoint).head_temperature
        self.head = NormalisedHead(self._layer, temperature, batch_norm=args.head_norm == "batch")
        if checkpoint is not None:
            self.load(checkpoint)

    def _temperature(self, args: Any, source: Source, has_pixels: bool) -> float:
        setting, width, classes = args.head_temperature, self._layer.in_features, self._layer.out_features
        if setting == "auto":
            kind = args.csg_features if has_pixels else "model"
            features, labels = self._features(source, kind, args.device)
            csg = cumulative_spectral_gradient(features, labels)
            value = analytic_temperature(width, num_classes=classes, csg=csg)
            how = (
                f"{width} features, {classes} classes and a CSG of {csg:.3f}, on the "
                f"{'pixels' if kind == 'pixels' else 'features'} of {len(labels):,} training rows"
            )
        elif setting == "no_csg":
            value, how = analytic_temperature(width), f"{width} features alone"
        else:
            value, how = (
                (math.sqrt(width), f"the square root of {width} features")
                if setting == "sqrt"
                else (float(setting), "the setting")
            )
        logger.info(f"Head temperature {value:.3f}, from {how}. Normalisation: {args.head_norm}.")
        return value

    def _features(self, source: Source, kind: str, device: torch.device) -> tuple[Tensor, Tensor]:
        most = _MOST_CSG_ROWS[kind]
        if source.is_stream:
            stream = islice(source.dataset, most)
            groups: Any = iter(lambda: list(islice(stream, _ROWS_AT_ONCE)), [])
        else:
            groups = map(
                source.rows,
                in_batches(np.sort(np.random.default_rng(0).permutation(len(source.dataset))[:most]), _ROWS_AT_ONCE),
            )
        features, labels = [], []
        with (
            seeded(0),
            observing(self.model),
            self._layer.register_forward_pre_hook(lambda _, given: features.append(given[0].float().cpu())),
        ):
            for batch in map(source.collate, groups):
                labels.append(Alignment().targets(batch).flatten())
                if kind == "model":
                    self.model(**send_to_device(without_labels(batch), device))
                else:
                    images = batch["pixel_values"].float()
                    height, width = (min(side, _CSG_SIDE) for side in images.shape[-2:])
                    features.append(F.adaptive_avg_pool2d(images, (height, width)).flatten(1))
        return torch.cat(features), torch.cat(labels)

    def install(self) -> None:
        self.model.set_submodule(self._name, self.head.train(self.model.training))

    def remove(self) -> None:
        self.head.fold_into(self._layer)
        self.model.set_submodule(self._name, self._layer)

    @contextmanager
    def folded(self) -> Iterator[None]:
        self.remove()
        try:
            yield
        finally:
            self.install()

    def save(self, checkpoint: Path) -> None:
        """The checkpoint's own weights have the folded head, which stock Transformers loads. This is what resumes."""
        (checkpoint / HEAD_NAME).parent.mkdir(exist_ok=True)
        save_file(self.head.state_dict(), checkpoint / HEAD_NAME)

    def load(self, checkpoint: str | Path) -> None:
        self.head.load_state_dict(load_file(Path(checkpoint, HEAD_NAME)))


def _foldable_head(model: nn.Module, inputs: Mapping[str, Any], norm: str) -> tuple[str, nn.Linear]:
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
    if norm == "batch" and layer.bias is None:
        raise InputError(f"{refusal}: {name} has no bias to take up BatchNorm's shift. Use head_norm='none'.")
    last = normalised[-1] if normalised else features.new_empty(0)
    if norm == "layer" and not torch.equal(last[:, 0] if last.ndim == 3 else last, features):
        raise InputError(
            f"{refusal}: a LayerNorm does not fold, so head_norm='layer' needs a model whose own LayerNorm "
            "feeds its head."
        )
    return name, layer
