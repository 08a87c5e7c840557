"""For `--show_examples`: training rows as the model sees them, in words and for images in a picture."""

import math
from itertools import groupby, islice

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_calib.data.source import seeded
from hf_calib.losses.smoothing import IGNORE_INDEX
from hf_calib.reporting.plots import panels, png
from hf_calib.reporting.tables import printable
from hf_calib.trainer.trainer import CalibMixin
from hf_calib.types import Batch
from hf_calib.vision.augmentation import finished
from hf_calib.vision.pixels import PixelFormat

_MOST_PICTURED, _COLUMNS = 48, 8


def pictured_examples(trainer: CalibMixin, count: int) -> bytes:
    """Of a batch of random training images, with their augmentation."""
    source = trainer.runner.setup.source(trainer.train_dataset, None)
    chosen = np.random.default_rng(0).permutation(len(source.dataset))[: min(count, _MOST_PICTURED)]
    with seeded(0):
        batch = finished(source.collate(source.rows(chosen.tolist())))
    images = PixelFormat.of(trainer.processing_class).pixels(batch["pixel_values"]).clamp(0, 1).permute(0, 2, 3, 1)
    columns, rows = min(len(images), _COLUMNS), math.ceil(len(images) / _COLUMNS)
    picture, _ = panels(rows, columns, (1.5 * columns, 1.7 * rows))
    for each in picture.axes:
        each.set_axis_off()
    for each, image, labels in zip(picture.axes, images, batch["labels"], strict=False):
        each.imshow(image.numpy())
        each.set_title(_class_names(labels, trainer.model)[:20], fontsize=8, parse_math=False)
    return png(picture)


def _class_names(labels: Tensor, model: PreTrainedModel) -> str:
    numbers = labels.nonzero().flatten().tolist() if labels.ndim else [int(labels)]
    return ", ".join(model.config.id2label[number] for number in numbers)


def shown_examples(trainer: CalibMixin, count: int) -> str:
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    batches = islice(trainer.runner.setup.plain_source(trainer.train_dataset).batches(1), count)
    lines = [printable(_shown(batch, tokenizer, trainer.model)) for batch in batches]
    numbered = (f"{number}. {line}" for number, line in enumerate(lines, 1))
    return "\n".join(["Training rows as the model sees them. It learns what stands between ⟦ and ⟧.", *numbered])


def _shown(batch: Batch, tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel) -> str:
    labels, names, tokens = batch["labels"][0], model.config.id2label, batch.get("input_ids", [[]])[0]
    read = (
        tokenizer.decode(tokens)
        if len(tokens)
        else f"{model.main_input_name} {[*batch[model.main_input_name].shape[1:]]}"
    )
    if labels.ndim == 0 or labels.is_floating_point():
        return f"{read} ⟦{_class_names(labels, model)}⟧"
    if model.config.is_encoder_decoder:
        return f"{read} ⟦{tokenizer.decode(labels[labels != IGNORE_INDEX])}⟧"
    pairs = list(zip(tokens.tolist(), labels.tolist(), strict=True))
    if model.get_output_embeddings() is None:
        tags = ("" if label == IGNORE_INDEX else f"⟦{names[label]}⟧" for _, label in pairs)
        return " ".join(tokenizer.decode(token) + tag for (token, _), tag in zip(pairs, tags, strict=True))
    runs = groupby(pairs, lambda pair: pair[1] != IGNORE_INDEX)
    return "".join(
        ("⟦{}⟧" if is_learned else "{}").format(tokenizer.decode([pair[is_learned] for pair in run]))
        for is_learned, run in runs
    )
