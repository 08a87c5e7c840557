"""A recipe's short help."""

import textwrap
from collections.abc import Mapping
from dataclasses import MISSING, Field, fields
from typing import Any

_WIDTH, _INDENT = 118, 30
_DATA = ("model_name_or_path", "train_file", "validation_file", "test_file", "dataset_name", "output_dir")
_TRAINING = ("num_train_epochs", "learning_rate", "label_smoothing_factor", "early_stopping_patience")
_AFTERWARDS = ("repair", "fold_calibration", "max_error")
# Transformers' own texts are longer than a line.
_STOCK_HELP = {
    "output_dir": "The folder for the model, its predictions and its report.",
    "num_train_epochs": "How often to go through the training data.",
    "learning_rate": "The highest learning rate.",
    "head_temperature": "Train on the logits divided by T, behind BatchNorm. T comes from a formula: no_csg, auto "
    "(with CSG) or sqrt. Or give a number, or none.",
    "label_smoothing_factor": "A fixed ε: the share of each label that is spread over the other answers.",
}


def short_help(kind: Any, defaults: Mapping[str, Any]) -> str:
    """`kind` is the recipe's options, and `defaults` has the training arguments' for a run on one's own data."""
    known = {setting.name: setting for setting in fields(kind)}
    own = [name for name in (*vars(kind).get("__annotations__", ()), *kind.main_flags) if name in known | _STOCK_HELP]
    shown = dict(defaults) | kind.defaults_in_words
    if shown.get("smoothing_schedule") == "auto":
        shown["label_smoothing_factor"] = "steered"
    groups = {"this recipe": own, "model and data": _DATA, "training": _TRAINING, "after training": _AFTERWARDS}
    if not shown.get("do_train", True):
        data = [name for name in _DATA if name != "train_file"]
        groups = {"this recipe": own, "model and data": data, "decisions": ("repair", "max_error", "coverage")}
    lines = [textwrap.fill(" ".join(kind.__doc__.split()), _WIDTH)]
    if kind.example:
        lines += ["", "example:", f"  hf-calib {kind.example}"]
    for title, names in groups.items():
        entries = [_entry(name, known.get(name), shown) for name in names if name not in kind.unfit_flags]
        lines += ["", f"{title}:", *entries]
    closing = "--help_all lists every flag, those of the stock trainer included. A YAML file of flags may come first."
    return "\n".join([*lines, "", closing]) + "\n"


def _entry(name: str, setting: Field | None, defaults: Mapping[str, Any]) -> str:
    text = _STOCK_HELP[name] if setting is None else setting.metadata["help"]
    default = defaults.get(name, None if setting is None else setting.default)
    if setting is not None and "choices" in setting.metadata:
        text += f" One of {', '.join(setting.metadata['choices'])}."
    if default is not None and default is not False and default is not MISSING:
        text += f" [{default:g}]" if isinstance(default, float) else f" [{default}]"
    return textwrap.fill(text, _WIDTH, initial_indent=f"  --{name}".ljust(_INDENT), subsequent_indent=" " * _INDENT)
