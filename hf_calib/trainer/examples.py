"""Training rows as the model sees them, with what it learns between ⟦ and ⟧."""

from collections.abc import Mapping
from itertools import groupby, islice
from typing import Any

from hf_calib.losses.checks import IGNORE_INDEX
from hf_calib.reporting.tables import printable
from hf_calib.trainer.parts import TrainerParts
from hf_calib.trainer.training_data import TrainerData


def shown_examples(trainer: TrainerParts, count: int) -> str:
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    batches = islice(TrainerData(trainer, {}).sources["train"].batches(1), count)
    lines = [printable(_shown(batch, tokenizer, trainer.model)) for batch in batches]
    numbered = (f"{number}. {line}" for number, line in enumerate(lines, 1))
    return "\n".join(["Training rows as the model sees them. It learns what stands between ⟦ and ⟧.", *numbered])


def _shown(batch: Mapping[str, Any], tokenizer: Any, model: Any) -> str:
    labels, names, tokens = batch["labels"][0], model.config.id2label, batch.get("input_ids", [[]])[0]
    read = (
        tokenizer.decode(tokens)
        if len(tokens)
        else f"{model.main_input_name} {[*batch[model.main_input_name].shape[1:]]}"
    )
    if labels.ndim == 0:
        return f"{read} ⟦{names[int(labels)]}⟧"
    if labels.is_floating_point():
        return f"{read} ⟦{', '.join(names[label] for label, share in enumerate(labels) if share > 0)}⟧"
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
