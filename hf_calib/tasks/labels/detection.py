"""Find out whether a classifier's rows may have several labels each, and what those are."""

import logging

from hf_calib.errors import InputError
from hf_calib.io import files
from hf_calib.io.labels import check_one_spelling, natural_order, spelling, with_new_classes
from hf_calib.io.run_predictions import OTHER_COLUMN
from hf_calib.metrics.labels import MOST_LABELS
from hf_calib.run.splits import Splits
from hf_calib.tasks.classes.options import ClassifierOptions
from hf_calib.tasks.labels.data import (
    LabelNames,
    from_indicators,
    indicator_columns,
    labels_in,
    sign_of_several,
    with_label_sets,
)

logger = logging.getLogger(__name__)


def with_any_label_sets(splits: Splits, options: ClassifierOptions) -> tuple[Splits, LabelNames | None]:
    """If rows may have several labels: the splits with a list of them in each cell of `label`, and all their names."""
    filled = {name: rows for name, rows in splits.items() if len(rows)}
    declared: list[str] = []
    if any("label" not in rows.column_names for rows in filled.values()):
        splits, declared = _from_indicator_columns(splits, options)
    elif options.asks_for_several_labels:
        splits = with_label_sets(splits, options.label_separator)
    elif not options.single_label and (sign := sign_of_several(splits)):
        logger.warning(
            f"The label {sign[:80]!r} is a list, so the data is read as several labels a row, and a blank cell as "
            "none. If each cell is one class, add --single_label."
        )
        splits = with_label_sets(splits, None)
    else:
        _refuse_unclear_lists(splits, options)
        return splits, None
    for name, rows in filled.items():
        if name != "train" and "label" in rows.column_names and not any(map(spelling, rows.unique("label"))):
            logger.warning(f"The {name} split has no labels, so it is not measured.")
            splits = {other: kept for other, kept in splits.items() if other != name}
    return splits, _label_names(splits, declared, options)


def _refuse_unclear_lists(splits: Splits, options: ClassifierOptions) -> None:
    """Such as `billing login`, where each word is also a label alone."""
    names = {spelling(cell) for rows in splits.values() if len(rows) for cell in rows.unique("label")}
    for name in () if options.single_label else sorted(names):
        for mark in " /+&":
            if len(parts := {part.strip() for part in name.split(mark)}) > 1 and parts <= names:
                raise InputError(
                    f"The label {name!r} could be one class, or a list of labels that also occur alone. Add "
                    f"--single_label for the first, or --label_separator {mark!r} for the second."
                )


def _from_indicator_columns(splits: Splits, options: ClassifierOptions) -> tuple[Splits, list[str]]:
    declared: list[str] = []
    for name, rows in [(name, rows) for name, rows in splits.items() if len(rows)]:
        columns = indicator_columns(rows, declared or options.indicator_columns, name)
        if "label" in rows.column_names or not columns:
            found = ", ".join(
                repr(column.removeprefix(OTHER_COLUMN)) for column in rows.column_names[:20] if column != files.LINE
            )
            raise InputError(
                f"The {name} data needs the column {options.label_columns[0]!r} like every split, or a column of 0 "
                f"and 1 for each label. Found: {found}. Name them with --label_column or --indicator_columns."
            )
        declared = declared or [column.removeprefix(OTHER_COLUMN) for column in columns]
        splits = splits | {name: from_indicators(rows, columns, name)}
    logger.info(f"A row may have several labels: each of the columns {', '.join(declared[:20])} is one.")
    return splits, declared


def _label_names(splits: Splits, declared: list[str], options: ClassifierOptions) -> LabelNames:
    names = declared
    for split, rows in splits.items():
        labels = {label for cell in (rows.unique("label") if len(rows) else ()) for label in labels_in(cell)}
        check_one_spelling(labels, f"The {split} data")
        names = with_new_classes(names, sorted(labels))
    if not 2 <= len(names) <= MOST_LABELS:
        raise InputError(
            f"The data has {len(names):,} labels, such as {names[:3]}, and needs 2 to {MOST_LABELS:,}. "
            "Check --label_column and --label_separator."
        )
    options.check_one_answer_a_row("several labels")
    unfit = (
        "positive_label",
        "confusion_prior",
        "hierarchy_prior",
        "similarity_prior",
        "corruptions",
        "corruptions_dir",
    )
    if given := [flag for flag in unfit if getattr(options, flag, None)] + ["repair top_label"] * (
        options.repair == "top_label"
    ):
        raise InputError(f"--{given[0]} needs one label a row, and the data has several. Leave it out.")
    return LabelNames(names if declared else sorted(names, key=natural_order))
