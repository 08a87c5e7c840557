"""A recipe's training, validation and test data."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from datasets import Dataset
from scipy.cluster.hierarchy import DisjointSet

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
from hf_calib.metrics.leakage import Repeats, repeated_rows, row_key
from hf_calib.modeling.ranks import made_once
from hf_calib.tasks.options import Conventions, RecipeOptions

if TYPE_CHECKING:
    from transformers import TrainingArguments

logger = logging.getLogger(__name__)

Splits = dict[str, Dataset]
SAMPLE_NAME = "the bundled English-German sample (model-written)"
SPLIT_NAMES = {"train": ("train",), "validation": ("validation", "valid", "val", "dev"), "test": ("test",)}
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 1000
_FOR_A_PROMISE, _MOST_HELD_OUT_SHARE = 300, 0.3  # From fewer rows, an error of 5% can seldom be promised.
_INPUT_COLUMNS = ("image", "audio", "source", "prompt", "text")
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
    chosen = {ours: next((name for name in names if name in found), None) for ours, names in SPLIT_NAMES.items()}
    if not any(chosen.values()):
        raise InputError(f"{options.dataset_name} has no train, validation or test split. Found: {', '.join(found)}.")
    return {ours: found[name] for ours, name in chosen.items() if name}


def check_not_empty(splits: Splits, options: RecipeOptions) -> None:
    for name, rows in splits.items():
        if not len(rows):
            raise InputError(
                f"The {name} split is empty: {given_files(options).get(name, options.dataset_name)} has no usable rows."
            )


def arrange(splits: Splits, options: RecipeOptions, args: TrainingArguments, keep_order: bool = False) -> Splits:
    """Hold out validation rows if need be, apply the limits, and drop the splits that the run will not use.

    With `keep_order` the rows are running text, so the held-out ones are the last.
    """
    check_not_empty(splits, options)
    if args.do_train and "train" not in splits:
        raise InputError("There is no training data. Give --train_file, or --do_train false to only measure.")
    groups = {name: group_keys(rows, options.group_column, name) for name, rows in splits.items()}
    if args.do_train and args.do_eval and "validation" not in splits:
        splits = splits | _hold_out(splits["train"], groups["train"], keep_order, options.conventions)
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


def _input_keys(rows: Dataset, column: str, least_words: int = 0) -> Iterator[bytes | None]:
    """Equal for equal inputs. Short lines, such as headings, repeat innocently, and get None."""
    columns = [name for name in (column, "pair") if name in rows.column_names]
    for batch in rows.select_columns(columns).with_format("arrow").iter(10_000):
        for cell, *more in zip(*(batch[name].to_pylist() for name in columns), strict=True):
            if isinstance(cell, dict):
                cell = cell["bytes"] or (
                    Path(cell["path"]).read_bytes() if Path(cell["path"]).is_file() else cell["path"]
                )
            yield None if least_words and len(cell.split()) < least_words else row_key(cell, *more)


def _units(rows: Dataset, groups: list[str] | None, joins_equal_inputs: bool) -> np.ndarray:
    """A number for each row, shared by rows that must stay together, and counted in order of their first row."""
    column = next((name for name in _INPUT_COLUMNS if name in rows.column_names and joins_equal_inputs), None)
    together = DisjointSet(range(len(rows)))
    for keys in filter(None, [groups, column and list(_input_keys(rows, column))]):
        firsts: dict[Any, int] = {}
        for row, key in enumerate(keys):
            together.merge(firsts.setdefault(key, row), row)
    numbers: dict[int, int] = {}
    return np.array([numbers.setdefault(together[row], len(numbers)) for row in range(len(rows))])


def _hold_out(rows: Dataset, groups: list[str] | None, keep_order: bool, conventions: Conventions) -> Splits:
    size, is_plain = _HELD_OUT_SHARE * len(rows), keep_order or not conventions.holds_out_distinct_inputs
    size = size if is_plain else max(size, min(_FOR_A_PROMISE, _MOST_HELD_OUT_SHARE * len(rows)))
    size, unit = min(_MOST_HELD_OUT, max(1, round(size))), _units(rows, groups, not is_plain)
    if unit.max() < 1:
        raise InputError("One training row or group is too few to hold out a validation split. Give --validation_file.")
    # Not the run's seed: runs that are compared must be validated on the same rows.
    order = np.arange(unit.max() + 1) if keep_order else np.random.default_rng(0).permutation(unit.max() + 1)
    last_first = order[:0:-1]  # One always stays for training.
    is_held = np.isin(unit, last_first[: 1 + np.searchsorted(np.bincount(unit)[last_first].cumsum(), size)])
    logger.info(f"No validation data was given, so {is_held.sum():,} of the {len(rows):,} training rows are held out.")
    return {"train": rows.select(np.flatnonzero(~is_held)), "validation": rows.select(np.flatnonzero(is_held))}


def warn_of_overlap(splits: Splits, column: str, what: str, least_words: int = 0) -> tuple[dict[str, int], Repeats]:
    """Count the measured rows whose input is also trained on; and find the validation rows that recur."""
    counts: dict[str, int] = {}
    repeats = Repeats([], {})
    for name in (name for name in ("validation", "test") if name in splits):
        keys = list(_input_keys(splits[name], column, least_words))
        repeated = (
            repeated_rows(filter(None, _input_keys(splits["train"], column, least_words)), keys)
            if "train" in splits
            else []
        )
        counts |= {f"{name}_rows_also_in_train": len(repeated)} if "train" in splits else {}
        if name == "validation":
            copies = Counter(keys)
            repeats = Repeats(repeated, {row: key.hex() for row, key in enumerate(keys) if key and copies[key] > 1})
        if repeated:
            effect = "They support no promise." if name == "validation" else "Such rows flatter the figures."
            logger.warning(
                f"Leakage: {len(repeated):,} of the {len(splits[name]):,} {name} rows have {what} that also occurs in "
                f"training, the first of them row {repeated[0] + 1:,}. {effect}"
            )
    return counts, repeats


def with_labels(rows: Dataset, name: str) -> Dataset | None:
    """None for a split that has no labels at all, as a Hub dataset's test split often does."""
    blank = [not (label and label.strip()) for label in rows["label"][:]]
    if any(blank) and (name == "train" or not all(blank)):
        raise InputError(f"{rows['input'][blank.index(True)]} has no label. Give it one, or remove it.")
    if any(blank):
        logger.warning(f"The {name} split has no labels, so it is not measured.")
    return None if any(blank) else rows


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
