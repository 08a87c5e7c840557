"""Read what a record of format 1 lacks from the files beside it."""

import ast
import json
import re
from pathlib import Path
from typing import Any

import yaml

from hf_calib.storage.folder import CARD_NAME

_OWN_TAGS = ("hf_calib", "label-smoothing", "generated_from_trainer")
# That release's defaults. Only a classifier's own limit was kept, by its tokenizer.
_PAIR_LENGTH, _BLOCK_LENGTH = 256, 512


def task_of_version_1(folder: Path) -> dict[str, Any]:
    """The input's length and prefix, and the card's facts, as later records hold them under `task`."""
    config, task = _json(folder / "config.json"), {}
    if "SequenceClassification" in "".join(config.get("architectures") or ()):
        truncation = _json(folder / "tokenizer.json").get("truncation") or {}
        task["max_length"] = truncation.get("max_length", _PAIR_LENGTH)
    elif (folder / "tokenizer_config.json").is_file():
        is_seq2seq = config.get("is_encoder_decoder") or (
            _json(folder / "adapter_config.json").get("task_type") == "SEQ_2_SEQ_LM"
        )
        task["max_length"] = _PAIR_LENGTH if is_seq2seq else _BLOCK_LENGTH

    card = (folder / CARD_NAME).read_text("utf-8") if (folder / CARD_NAME).is_file() else ""
    if " with `hf_calib`" not in card:
        return task
    facts = _card_facts(card)
    example = re.fullmatch(r"(.*)(A dog runs through the park\.|Berlin)", facts.get("example_input", ""), re.DOTALL)
    if example and "translation" in facts.get("tags", ()):
        task["prefix"] = example[1]
    return task | {"card": facts}


def _json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}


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
