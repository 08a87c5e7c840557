"""`hf-calib audit`."""

import json
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import datasets

from hf_calib.calibration.record import Record
from hf_calib.errors import InputError, show
from hf_calib.io.atomic import write_text
from hf_calib.io.columns import PAIR_NAMES, candidates
from hf_calib.io.writing import check_output, check_page
from hf_calib.reporting.page import render, suspects_section
from hf_calib.reporting.suspects import suspects_table, write_suspects
from hf_calib.reporting.tables import Table, bullets, text_table
from hf_calib.tools.audit import (
    Leakage,
    WrongLabels,
    find_leakage,
    read_columns,
    split_paths,
    with_one_input,
    wrong_labels,
)


def audit(flags: Namespace) -> None:
    datasets.disable_progress_bars()
    paths = split_paths(flags)
    _check_outputs(flags, list(paths.values()))
    splits = read_columns(paths, flags)
    names, group_column = _columns_to_judge(flags, next(iter(splits.values())))
    flags.input_column = names[0] if names else None
    if len(names) > 1:
        splits = {name: with_one_input(columns, names, name) for name, columns in splits.items()}
    (name, first), source = next(iter(splits.items())), next(iter(paths.values()), Path())
    leakage, wrong = find_leakage(splits, flags.label_column, group_column, flags.input_column), WrongLabels("")
    if not flags.no_suspects:
        wrong = wrong_labels(first, leakage.label_column, name, source if source.is_dir() else source.parent, flags)
    if flags.suspects:
        if wrong.suspects is None:
            raise InputError(wrong.finding)
        write_suspects(flags.suspects, wrong.suspects)

    lines = leakage.findings()
    if wrong.finding and leakage.label_column is not None:
        where = f" They are all in {flags.suspects}." if flags.suspects else " --suspects FILE writes them all out."
        lines.append(wrong.finding + (where if wrong.suspects else ""))
    if flags.html:
        write_text(flags.html, render("Audit", lines, [suspects_section(wrong.suspects or [], wrong.pictures)]))
    if flags.json:
        show(json.dumps(asdict(leakage) | {"suspect_labels": wrong.suspects}, indent=2))
    else:
        show("\n\n".join([bullets(lines), *map(text_table, _tables(leakage, wrong))]))


def _columns_to_judge(flags: Namespace, header: Iterable[str]) -> tuple[list[str], str | None]:
    """The input's columns and the group's: from the flags, from a run, or by their usual names."""
    task = Record.load(flags.run).task if flags.run else {}
    names = flags.input_columns or [
        *candidates(header, task.get("input_columns", ()))[:1],
        *task.get("joined_columns", ()),
    ]
    names = [*names, *filter(None, [flags.text_pair_column or task.get("pair_column")])]
    pairs = (list(pair) for pair in PAIR_NAMES if len(candidates(header, pair)) == 2)
    return names or next(pairs, []), flags.group_column or task.get("group_column")


def _check_outputs(flags: Namespace, inputs: list[Path]) -> None:
    if flags.no_suspects and (flags.suspects or flags.model_name_or_path):
        raise InputError("--no_suspects contradicts the flags for finding wrong labels. Keep one or the other.")
    check_page(flags.html, inputs)
    if flags.suspects:
        of_dataset = Path(flags.dataset_name).rglob("*") if flags.dataset_name else ()
        check_output(flags.suspects, [*inputs, *of_dataset], flags.overwrite, "--suspects")


def _tables(leakage: Leakage, wrong: WrongLabels) -> list[Table]:
    skills = [
        [name, "too little data" if skill is None else f"{skill:.2f}"] for name, skill in leakage.column_skill.items()
    ]
    shown = [
        suspects_table(wrong.suspects or [], width=50),
        [["column", "skill alone (0: chance, 1: perfect)"], *skills],
    ]
    return [table for table in shown if len(table) > 1]
