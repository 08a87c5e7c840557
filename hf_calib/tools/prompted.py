"""`hf-calib calibrate MODEL --labels ... --prompt ...`: calibrate a language model as a classifier."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from hf_calib.errors import InputError
from hf_calib.io.flags import option
from hf_calib.io.labels import counted_classes, match_classes
from hf_calib.modeling.folding import forget_fold
from hf_calib.run.models import load_pretrained
from hf_calib.tasks.classes.data import encoded_labels
from hf_calib.tasks.classes.model import labelled_splits
from hf_calib.tasks.classes.options import ClassifierOptions
from hf_calib.tasks.classes.texts import read_labelled_texts
from hf_calib.tasks.language_model.data import language_model_kind
from hf_calib.tasks.prompted.task import SLOT, PromptedClasses
from hf_calib.trainer.flags import parse
from hf_calib.trainer.run import Run
from hf_calib.trainer.trainer import CalibTrainer


@dataclass
class Options(ClassifierOptions):
    """Calibrate a language model as a classifier that answers in your own label names."""

    labels: list[str] | None = option(None, "The classes, as the model is to write them.")
    prompt: str = option("{text}\nLabel:", "What the model reads, with {text} where the input goes.")
    text_column: list[str] | None = option(None, "The column of text, or several to join.")
    text_pair_column: str | None = option(None, "The second text of a pair.")
    max_seq_length: int | None = option(None, "The most tokens of the filled prompt.")

    def check_against(self, args: Any) -> None:
        super().check_against(args)
        if SLOT not in self.prompt:
            raise InputError(f"--prompt needs {SLOT}, which is where each input goes.")


def _label_names(options: Options, in_data: list[str]) -> tuple[list[str], dict[str, int]]:
    """And the number of each of the data's labels."""
    given = options.labels or in_data
    names = [name.strip() for name in given[0].split(",")] if len(given) == 1 else list(given)
    numbers = match_classes(in_data, names) or counted_classes(in_data, names)
    if unknown := [label for label in in_data if label not in numbers]:
        raise InputError(
            f"The data has the label {unknown[0]!r}, which is not among the --labels. Add it, or spell it alike."
        )
    return names, numbers


def calibrate_prompted(argv: Sequence[str]) -> None:
    options, args = parse(
        Options, argv, lambda options: {"output_dir": "runs/calibrate", "per_device_eval_batch_size": 8}
    )
    run = Run(options, args)
    options.single_label = True
    data = read_labelled_texts(options, options.text_column, options.text_pair_column)
    tables, (names, numbers) = run.arrange(data.tables), _label_names(options, data.names)
    run.count_overlap(tables, "text", "a text")
    if language_model_kind(name := str(options.model_name_or_path)) != "causal":
        raise InputError(f"--labels and --prompt need a causal language model, and {name} is none.")
    model, tokenizer = load_pretrained(name, "causal", options.dtype, trains=False)
    forget_fold(model)  # A repair of its tokens is now part of the model, whose labels get one of their own.

    # A shell leaves `\n` as it was typed.
    task = PromptedClasses(
        labels=names, prompt=options.prompt.replace("\\n", "\n"), max_length=options.max_seq_length, **data.columns
    )
    splits, labels = labelled_splits(dict.fromkeys(tables), tables, "text"), encoded_labels(tables, data.names)
    for split, rows in splits.items():
        pairs = [
            (text, numbers[data.names[label]]) for text, label in zip(rows.texts["input"], labels[split], strict=True)
        ]
        splits[split] = replace(rows, rows=pairs)
    trainer = CalibTrainer(model, args, processing_class=tokenizer)
    task.endings(trainer)
    run.train_and_measure(trainer, task, splits)
    run.finish()
