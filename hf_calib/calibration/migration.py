"""Read what the record of an earlier release lacks from the files beside it."""

import ast
import re
from pathlib import Path
from typing import Any

import yaml

from hf_calib.io.atomic import read_json
from hf_calib.io.folder import CARD_NAME
from hf_calib.metrics.graders import Grader

_OWN_TAGS = ("hf_calib", "label-smoothing", "generated_from_trainer")
# That release's defaults. Only a classifier's own limit was kept, by its tokenizer.
_PAIR_LENGTH, _BLOCK_LENGTH = 256, 512


def task_of_version_1(folder: Path) -> dict[str, Any]:
    """The input's length and prefix, and the card's facts, as later records hold them under `task`."""
    config, task = read_json(folder / "config.json"), {}
    if "SequenceClassification" in "".join(config.get("architectures") or ()):
        truncation = read_json(folder / "tokenizer.json").get("truncation") or {}
        task["max_length"] = truncation.get("max_length", _PAIR_LENGTH)
    elif (folder / "tokenizer_config.json").is_file():
        is_seq2seq = config.get("is_encoder_decoder") or (
            read_json(folder / "adapter_config.json").get("task_type") == "SEQ_2_SEQ_LM"
        )
        task["max_length"] = _PAIR_LENGTH if is_seq2seq else _BLOCK_LENGTH

    facts = _card_facts(_own_card(folder))
    example = re.fullmatch(r"(.*)(A dog runs through the park\.|Berlin)", facts.get("example_input", ""), re.DOTALL)
    if example and "translation" in facts.get("tags", ()):
        task["prefix"] = example[1]
    return task | ({"card": facts} if facts else {})


def with_training_facts(task: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Before records named their task, only the card had the training settings and the library."""
    card = _own_card(folder)
    rows = re.findall(
        r"^\| (learning rate|\w+ in a batch, on each device|devices × .+|steps|epochs|seed) \| (.+) \|$", card, re.M
    )
    facts = {"training": dict(rows), "library": "peft" * ("\nlibrary_name: peft" in card)}
    return (
        task | {"card": {name: value for name, value in facts.items() if value} | task.get("card", {})}
        if card
        else task
    )


def _own_card(folder: Path) -> str:
    card = (folder / CARD_NAME).read_text("utf-8", "replace") if (folder / CARD_NAME).is_file() else ""
    return card if " with `hf_calib`" in card else ""


def _card_facts(card: str) -> dict[str, Any]:
    try:
        metadata = dict(yaml.safe_load(card.removeprefix("---").partition("\n---\n")[0]))
    except (yaml.YAMLError, TypeError, ValueError):
        return {}  # Edited by hand, which must not keep the model from opening.
    result = ((metadata.get("model-index") or [{}])[0].get("results") or [{}])[0]
    dataset = result.get("dataset", {})
    example = re.search(r"^inputs = tokenizer\((['\"].*['\"]), return_tensors", card, re.MULTILINE)
    facts = {
        "language": metadata.get("language"),
        "license": metadata.get("license"),
        "finetuned_from": metadata.get("base_model"),
        "tags": [tag for tag in metadata.get("tags", ()) if tag not in _OWN_TAGS],
        "tasks": result.get("task", {}).get("type"),
        "dataset_tags": metadata.get("datasets"),
        "dataset": [name for name in [dataset.get("name")] if name not in (None, "unnamed data")],
        "dataset_args": dataset.get("config"),
        "example_input": example and ast.literal_eval(example[1]),
    }
    return {name: value for name, value in facts.items() if value}


def grader_of_promise(record: dict[str, Any]) -> Grader | None:
    """Before version 4, only a promise said what counts as right."""
    if (least := (record.get("abstention") or {}).get("min_quality")) is None:
        return None
    return Grader(
        {"summary": "rouge_l", "transcript": "word_accuracy"}.get(record.get("task", {}).get("text_kind"), "chrf"),
        least,
    )
