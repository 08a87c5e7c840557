"""A recipe's training, validation and test data."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from datasets import Dataset

from hf_calib.calibration.abstention import USUAL_ERROR, enough_rows, fewest_rows, most_errors
from hf_calib.calibration.results import halves
from hf_calib.calibration.sets import check_enough_rows
from hf_calib.errors import InputError
from hf_calib.io.columns import Layout
from hf_calib.io.files import (
    load_hub_dataset,
    numbered,
    other_column,
    read_table,
    select_columns,
    with_joined,
    without_blank_rows,
)
from hf_calib.io.labels import class_key
from hf_calib.metrics.duplicates import first_equals, linked
from hf_calib.modeling.ranks import made_once
from hf_calib.tasks.options import Conventions, RecipeOptions

if TYPE_CHECKING:
    from transformers import TrainingArguments

logger = logging.getLogger(__name__)

Splits = dict[str, Dataset]
FindAlike = Callable[[Dataset, Conventions], np.ndarray]  # For each row, the first with such an input.
SAMPLE_NAME = "the bundled English-German sample (model-written)"
SPLIT_NAMES = {"train": ("train",), "validation": ("validation", "valid", "val", "dev", "eval"), "test": ("test",)}
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 1000
_MOST_HELD_OUT_SHARE, _MOST_FOR_AN_ASKED_PROMISE = 0.3, 0.5
_SAMPLE_SPLIT_SHARE = 0.25


def bundled_sample(layouts: Sequence[Layout]) -> Splits:
    return in_three(read_table(sample_file("everyday_en_de.tsv", SAMPLE_NAME), layouts))


def sample_file(name: str, description: str) -> Path:
    logger.info(f"No data was given, so this run uses {description}.")
    return Path(str(files("hf_calib.data") / "samples" / name))


def in_three(rows: Dataset) -> Splits:
    """A sample's splits. Its file goes topic by topic, and each split should have them all."""
    size = round(_SAMPLE_SPLIT_SHARE * len(rows))
    parts = np.split(np.random.default_rng(0).permutation(len(rows)), [-2 * size, -size])
    return {name: rows.select(part) for name, part in zip(SPLIT_NAMES, parts, strict=True)}


def read_splits(
    options: RecipeOptions,
    layouts: Sequence[Layout],
    read_file: Callable[[Path], Dataset],
    may_be_blank: str = "",
    joined_columns: Sequence[str] = (),
) -> Splits:
    """The text columns of each split that was given, without blank rows. `joined_columns` are added to `text`."""

    def tidied(rows: Dataset, where: str | Path) -> Dataset:
        return without_blank_rows(with_joined(rows, "text", joined_columns, where), where, may_be_blank)

    def selected(rows: Dataset, where: str) -> Dataset:
        table = select_columns(rows, layouts, where, keeps_others=True)
        return numbered(table) if may_be_blank else table

    def read() -> Splits:
        if not options.dataset_name:
            return {name: tidied(read_file(path), path) for name, path in given_files(options).items()}
        where = {name: (f"{options.dataset_name} ({name})", rows) for name, rows in hub_splits(options).items()}
        return {name: tidied(selected(rows, label), label) for name, (label, rows) in where.items()}

    return made_once(read)


def tokenised(splits: Splits, tokenise: Callable[[Dataset, str], Dataset]) -> Splits:
    """`tokenise` gets each split's rows and its name."""
    return made_once(lambda: {name: tokenise(rows, name) for name, rows in splits.items()})


def given_files(options: RecipeOptions) -> dict[str, Path]:
    paths = {"train": options.train_file, "validation": options.validation_file, "test": options.test_file}
    return {name: Path(path).expanduser() for name, path in paths.items() if path}


def hub_splits(options: RecipeOptions) -> Splits:
    found = load_hub_dataset(str(options.dataset_name), options.dataset_config_name)
    chosen = {}
    for ours, usual in SPLIT_NAMES.items():
        if (asked := getattr(options, f"{ours}_split")) and asked not in found:
            raise InputError(f"{options.dataset_name} has no split {asked!r}. Found: {', '.join(found)}.")
        alike = [name for name in found if name.startswith(tuple(f"{each}_" for each in usual))]
        if name := asked or next((name for name in usual if name in found), None):
            chosen[ours] = name
        elif len(alike) > 1 and ours == "train":
            raise InputError(f"{options.dataset_name} has the splits {', '.join(alike)}. Name one with --train_split.")
        elif len(alike) == 1:
            chosen[ours] = alike[0]
    flags = "--train_split, --validation_split and --test_split"
    if not chosen:
        raise InputError(f"{options.dataset_name} has the splits {', '.join(found)}. Say which is which with {flags}.")
    if len(chosen) < len(SPLIT_NAMES) and (unused := [name for name in found if name not in chosen.values()]):
        logger.warning(f"{options.dataset_name}: {', '.join(unused)} go unused. To use one, name it with {flags}.")
    return {ours: found[name] for ours, name in chosen.items()}


def check_not_empty(splits: Splits, options: RecipeOptions) -> None:
    for name, rows in splits.items():
        if not len(rows):
            raise InputError(
                f"The {name} split is empty: {given_files(options).get(name, options.dataset_name)} has no usable rows."
            )


def arrange(
    splits: Splits, find_alike: FindAlike | None, options: RecipeOptions, args: TrainingArguments, keep_order: bool
) -> Splits:
    """Hold out validation rows if need be, apply the limits, and drop the splits that the run will not use.

    With `keep_order` the rows are running text, so the held-out ones are the last.
    """
    check_not_empty(splits, options)
    if args.do_train and "train" not in splits:
        raise InputError("There is no training data. Give --train_file, or --do_train false to only measure.")
    groups = {name: group_keys(rows, options.group_column, name) for name, rows in splits.items()}
    if args.do_train and args.do_eval and "validation" not in splits:
        splits = splits | _hold_out(splits["train"], groups["train"], find_alike, options, keep_order)
        groups = {name: group_keys(rows, options.group_column, name) for name, rows in splits.items()}
    if args.do_train and options.group_column:
        splits = _without_measured_groups(splits, groups, options.group_column)
    arranged = _used_rows(splits, options, args)
    if not args.do_train and not arranged.keys() - {"train"}:
        raise InputError("There is nothing to do. Give --validation_file or --test_file to measure, or train.")
    if options.wants_guarantee and len(arranged.get("validation", ())) < 2:
        raise InputError("A promise is set on validation data. Give --validation_file.")
    if options.coverage is not None:
        check_enough_rows(len(arranged["validation"]), options.coverage)
    if options.wants_guarantee and options.conventions.reserves_half_for_promises:
        parts = map(arranged["validation"].select, halves(len(arranged["validation"])))
        arranged |= dict(zip(("validation", "reserved"), parts, strict=True))
    return arranged


def _used_rows(splits: Splits, options: RecipeOptions, args: TrainingArguments) -> Splits:
    limits = {
        "train": options.max_train_samples,
        "validation": options.max_eval_samples,
        "test": options.max_predict_samples,
    }
    used = {
        "train": args.do_train or args.smoothing_prior != "uniform" or args.class_weights == "balanced",
        "validation": args.do_eval or args.eval_strategy != "no",
        "test": args.do_predict,
    }
    return {
        name: splits[name].select(range(min(len(splits[name]), limits[name] or len(splits[name]))))
        for name in SPLIT_NAMES
        if name in splits and used[name]
    }


def group_keys(rows: Dataset, column: str | None, split: str) -> list[str] | None:
    """Each row's group. A row whose cell is blank is a group of its own."""
    if column is None:
        return None
    cells = rows[other_column(rows, column, f"--group_column: the {split} data")][:]
    return [class_key(cell) or f"\0{split} {number}" for number, cell in enumerate(cells)]


def _without_measured_groups(splits: Splits, groups: Mapping[str, Any], column: str) -> Splits:
    measured = {key for name in splits if name != "train" for key in groups[name]}
    kept = [row for row, key in enumerate(groups["train"]) if key not in measured]
    if len(kept) < len(groups["train"]) / 2:
        raise InputError(
            f"Most training rows share their {column} with validation or test rows. Split the files by that column, or "
            "give all rows as --train_file."
        )
    if dropped := len(groups["train"]) - len(kept):
        logger.info(f"{dropped:,} training rows share their {column} with measured rows, and are left out.")
    return splits | {"train": splits["train"].select(kept)}


def _units(count: int, *kinds: np.ndarray | None) -> np.ndarray:
    """A number for each row, counted from 0 and shared by rows that must stay together.

    Args:
        kinds: Each has, for every row, the number of the first that it goes with.
    """
    links = [[np.arange(count), firsts] for firsts in (np.arange(count), *kinds) if firsts is not None]
    return np.unique(linked(count, np.concatenate(links, axis=1)), return_inverse=True)[1]


def _hold_out(
    rows: Dataset, groups: list[str] | None, find_alike: FindAlike | None, options: RecipeOptions, keep_order: bool
) -> Splits:
    size, is_plain = _HELD_OUT_SHARE * len(rows), keep_order or not options.conventions.holds_out_distinct_inputs
    if not is_plain:
        size = max(size, min(enough_rows(USUAL_ERROR), _MOST_HELD_OUT_SHARE * len(rows)))
    size = min(_MOST_HELD_OUT, max(1, round(size)))
    alike = None if is_plain or find_alike is None else find_alike(rows, options.conventions)
    unit = _units(len(rows), alike, first_equals(groups) if groups else None)
    if unit.max() < 1:
        raise InputError("One training row or group is too few to hold out a validation split. Give --validation_file.")
    # Not the run's seed: runs that are compared must be validated on the same rows.
    order = np.arange(unit.max() + 1) if keep_order else np.random.default_rng(0).permutation(unit.max() + 1)
    order, sizes, for_a_promise = order[::-1], np.bincount(unit), 0
    if not is_plain and options.conventions.keeps_near_duplicates_together:
        for_a_promise = _units_for_a_promise(sizes[order], options)
    count = max(1 + int(np.searchsorted(sizes[order].cumsum(), size)), for_a_promise)
    is_held = np.isin(unit, order[:-1][:count])  # One always stays for training.
    logger.info(f"No validation data was given, so {is_held.sum():,} of the {len(rows):,} training rows are held out.")
    return {"train": rows.select(np.flatnonzero(~is_held)), "validation": rows.select(np.flatnonzero(is_held))}


def _units_for_a_promise(sizes: np.ndarray, options: RecipeOptions) -> int:
    """How many of the first units to hold out, since each counts as one row in a promise."""

    def within(share: float) -> int:
        return int((sizes.cumsum() <= share * sizes.sum()).sum())

    usual, most = min(enough_rows(USUAL_ERROR), within(_MOST_HELD_OUT_SHARE)), within(_MOST_FOR_AN_ASKED_PROMISE)
    if options.max_error is None or most < fewest_rows(options.max_error, 1 - options.confidence_level):
        return usual
    return max(usual, min(enough_rows(options.max_error), most))


def say_what_can_be_promised(rows: int, options: RecipeOptions, were_held_out: bool) -> None:
    """Before the long work. `rows` counts the validation rows that are evidence."""
    error, risk = options.max_error or USUAL_ERROR, 1 - options.confidence_level
    enough, fewest = enough_rows(error), math.ceil(fewest_rows(error, risk))
    if options.max_error is None and (rows >= enough or not options.has_data):
        return
    basis = f"{rows:,} new, independent validation rows"
    if rows < fewest:
        outlook = (
            f"An error of {100 * error:g}% cannot be promised from {basis}: even a faultless model needs {fewest:,}."
        )
    else:
        outlook = (
            f"A promise of {100 * error:g}% would rest on {basis}. To accept them all, at most "
            f"{most_errors(rows, error, risk):,} may be wrong."
        )
    if rows < enough:
        outlook += f" A real model usually needs about {enough:,}."
    if were_held_out and options.max_error is None:
        outlook += f" With --max_error {error:g}, more are held out if that can help."
    logger.log(logging.WARNING if options.max_error and rows < fewest else logging.INFO, outlook)


def with_labels(rows: Dataset, name: str) -> Dataset | None:
    """None for a split that has no labels at all, as a Hub dataset's test split often does."""
    blank = [not (label and label.strip()) for label in rows["label"][:]]
    if any(blank) and name == "train":
        raise InputError(f"{rows['input'][blank.index(True)]} has no label. Give it one, or remove it.")
    if all(blank):
        logger.warning(f"The {name} split has no labels, so it is not measured.")
        return None
    if any(blank):
        logger.warning(f"The {name} data: skipped {sum(blank):,} rows without a label.")
    return rows.select(np.flatnonzero(np.logical_not(blank))) if any(blank) else rows


def read_tables(options: RecipeOptions, **columns: str | Sequence[str]) -> Splits:
    """Each split that the flags name, from a table or from the Hub.

    Args:
        columns: For each column of the result, the name or the names that it may have in the data.

    Example:
        tables = read_tables(options, text=["review", "text"], label="stars")
    """
    if not options.has_data:
        raise InputError("There is no data. Give --train_file, or --dataset_name.")
    layouts = [{role: [names] if isinstance(names, str) else names for role, names in columns.items()}]
    return read_splits(options, layouts, partial(read_table, layouts=layouts, form=options, keeps_others=True))
