"""`hf-calib audit`: overlap between a dataset's splits, columns that give the label away, and wrong labels."""

import json
from argparse import Namespace
from itertools import combinations
from pathlib import Path
from typing import Any

import datasets

from hf_calib.commands.wrong_labels import FILE_NAME, WrongLabels, wrong_labels
from hf_calib.data import files
from hf_calib.data.columns import candidates, names_for, settle
from hf_calib.data.delimited import is_index_column, plain_name
from hf_calib.data.reading import FileFormat
from hf_calib.data.writing import check_output
from hf_calib.errors import InputError
from hf_calib.metrics.leakage import SUSPECT_SKILL, column_skill, repeated_rows, row_key
from hf_calib.reporting.suspects import suspects_table, write_suspects
from hf_calib.reporting.tables import bullets, text_table
from hf_calib.storage.files import write_text
from hf_calib.storage.outputs import check_page

_LABEL_NAMES = ("label", "labels", "category", "class", "target", "y")
_SPLIT_ORDER = ("train", "val", "dev", "test")
# In a column whose values are nearly all different, such as a text or an id, a repeat across splits means something.
_DISTINCT_SHARE = 0.9

Columns = dict[str, list[Any]]


def audit(flags: Namespace) -> None:
    datasets.disable_progress_bars()
    paths = _paths(flags)
    if flags.no_suspects and (flags.suspects or flags.model_name_or_path):
        raise InputError("--no_suspects contradicts the flags for finding wrong labels. Keep one or the other.")
    check_page(flags.html, paths.values())
    if flags.suspects:
        check_output(
            flags.suspects, [*paths.values(), *_local_files(flags.dataset_name)], flags.overwrite, "--suspects"
        )
    splits = _read(paths, flags)
    first = next(iter(splits.values()))
    label = _label_column(first, flags.label_column, next(iter(splits)))
    overlaps = [row for pair in combinations(splits, 2) for row in _overlaps(*pair, splits, label)]
    skills = {
        name: column_skill(values, first[label])
        for name, values in first.items()
        if label and name not in (label, FILE_NAME) and not isinstance(values[0], bytes)
    }
    suspects = [name for name, skill in skills.items() if skill is not None and skill >= SUSPECT_SKILL]
    wrong = WrongLabels("")
    if not flags.no_suspects:
        source = next(iter(paths.values()), Path())
        wrong = wrong_labels(first, label, next(iter(splits)), source if source.is_dir() else source.parent, flags)
    if flags.suspects and wrong.suspects is None:
        raise InputError(wrong.finding)
    if flags.suspects:
        write_suspects(flags.suspects, wrong.suspects or [])
    lines = [
        f"{each['rows']:,} of the {each['of']:,} rows of {each['split']} also occur in {each['also_in']}, going by "
        f"{', '.join(each['columns'])}. The first: row {each['first_row']:,}."
        for each in overlaps
        if each["rows"]
    ] or ["No row occurs in two splits." if overlaps else "There is only one split, so overlap was not checked."]
    lines += [
        f"The column {name!r} alone predicts {label!r} suspiciously well. Will it exist at prediction time?"
        for name in suspects
    ]
    if label is None:
        lines.append("No label column was found, so none was checked for giving it away. Name it with --label_column.")
    elif not suspects and any(skill is not None for skill in skills.values()):
        lines.append(f"No column alone gives {label!r} away.")
    if wrong.finding and label is not None:
        where = f" They are all in {flags.suspects}." if flags.suspects else " --suspects FILE writes them all out."
        lines.append(wrong.finding + where * bool(wrong.suspects))
    if flags.html:
        from hf_calib.reporting.page import render, suspects_section

        write_text(flags.html, render("Audit", lines, [suspects_section(wrong.suspects or [], wrong.pictures)]))
    if flags.json:
        content = {"overlaps": overlaps, "label_column": label, "column_skill": skills, "suspect_columns": suspects}
        print(json.dumps(content | {"suspect_labels": wrong.suspects}, indent=2))
        return
    print(bullets(lines))
    if wrong.suspects:
        print("\n" + text_table(suspects_table(wrong.suspects, width=50)))
    if skills:
        rows = [[name, "too little data" if skill is None else f"{skill:.2f}"] for name, skill in skills.items()]
        print("\n" + text_table([["column", "skill alone (0: chance, 1: perfect)"], *rows]))


def _local_files(dataset_name: str | None) -> list[Path]:
    return list(Path(dataset_name).rglob("*")) if dataset_name else []


def _paths(flags: Namespace) -> dict[str, Path]:
    named = {"train": flags.train_file, "validation": flags.validation_file, "test": flags.test_file}
    given = {str(path): path for path in flags.splits} | {name: path for name, path in named.items() if path}
    if len(given) == 1 and (folder := next(iter(given.values()))).is_dir():
        found = [
            path
            for word in _SPLIT_ORDER
            for path in sorted(folder.iterdir())
            if path.name.lower().startswith(word) and files.is_table(path)
        ]
        of_splits = [path for word in _SPLIT_ORDER for path in sorted(folder.glob(f"{word}*/")) if any(path.glob("*/"))]
        given = {path.name: path for path in found or of_splits or [folder]}
    return given


def _read(given: dict[str, Path], flags: Namespace) -> dict[str, Columns]:
    if flags.dataset_name:
        tables = files.load_hub_dataset(flags.dataset_name, flags.dataset_config_name)
    else:
        tables = {name: _read_file(path, flags) for name, path in given.items()}
    if not tables:
        raise InputError(
            "There is nothing to audit. "
            "Give the splits' files with the training one first, a folder of tables, or --dataset_name."
        )
    for name, table in tables.items():
        if not len(table):
            raise InputError(f"{name} is empty: it has no rows.")
    return {name: _columns(table) for name, table in tables.items()}


def _read_file(path: Path, flags: Namespace) -> datasets.Dataset:
    form = FileFormat.from_flags(flags)
    if path.is_dir():
        from hf_calib.data.images import media_files

        names = [name for name in media_files(path) if len(name.parts) > 1]
        if not names:
            raise InputError(f"There is nothing to audit in {path}: no table named train, and no folders of images.")
        cells = [{"bytes": (path / name).read_bytes()} for name in names]
        return datasets.Dataset.from_dict(
            {"image": cells, "label": [name.parts[0] for name in names], FILE_NAME: [*map(str, names)]}
        )
    if files.is_table(path) or path.is_file():
        return files.read_whole_table(path, [flags.label_column] if flags.label_column else _LABEL_NAMES, form)
    return files.read_aligned(
        path, {side: [side] for side in (flags.source_lang, flags.target_lang)}, form
    ).remove_columns(files.LINE)


def _columns(table: datasets.Dataset) -> Columns:
    arrow = table.with_format("arrow")[:].flatten()
    # A stored image is its bytes; its file name is no input.
    is_file_name = (
        {
            name
            for name in arrow.column_names
            if name.endswith(".path") and arrow[name.removesuffix("path") + "bytes"].null_count == 0
        }
        if any(name.endswith(".bytes") for name in arrow.column_names)
        else set()
    )
    kept = [
        name
        for name in arrow.column_names
        if name not in is_file_name and not is_index_column(plain_name(name)) and arrow[name].null_count < len(arrow)
    ]
    return {plain_name(name).removesuffix(".bytes"): arrow[name].to_pylist() for name in kept}


def _label_column(columns: Columns, asked: str | None, where: str) -> str | None:
    if asked and plain_name(asked) not in columns:
        raise InputError(f"There is no column {asked!r}. Found: {', '.join(columns)}.")
    matches = candidates(columns, names_for(asked, _LABEL_NAMES))
    return settle(where, "label", matches, columns.get) if matches else None


def _overlaps(earlier: str, later: str, splits: dict[str, Columns], label: str | None) -> list[dict[str, Any]]:
    first, second = splits[earlier], splits[later]
    shared = [name for name in first if name in second and name not in (label, FILE_NAME)]
    inputs = [name for name in shared if name != "id" and not name.endswith("_id")] or shared
    if not inputs:
        raise InputError(
            f"{earlier} and {later} share no input column. Found: {', '.join(first)}; and {', '.join(second)}."
        )
    telling = [
        name
        for name in shared
        if [name] != inputs and _is_text(first[name]) and len(set(first[name])) >= _DISTINCT_SHARE * len(first[name])
    ]
    rows: list[dict[str, Any]] = []
    for names in (inputs, *([name] for name in telling)):
        keys = [list(map(row_key, *(split[name] for name in names))) for split in (first, second)]
        repeated = repeated_rows(*keys)
        if not rows or len(repeated) > rows[0]["rows"]:
            found = {"rows": len(repeated), "of": len(keys[1]), "first_row": repeated[0] + 1 if repeated else None}
            rows.append({"split": later, "also_in": earlier, "columns": names, **found})
    return rows


def _is_text(values: list[Any]) -> bool:
    """Measurements repeat by chance, and row numbers start afresh in each file."""
    return isinstance(values[0], bytes) or (
        all(isinstance(each, str | None) for each in values) and any(letter.isalpha() for letter in values[0] or "")
    )
