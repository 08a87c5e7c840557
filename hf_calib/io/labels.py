"""When two spellings name the same class.

Within one file, `250`, `250.0` and `0250` are three classes. Between files, spelling is a matter of habit, so a label
joins a known class that differs only in that, if nothing else could be meant.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from hf_calib.errors import InputError
from hf_calib.types import Cell


def spelling(value: object) -> str:
    """`é` as typed and as macOS stores it are the same."""
    return "" if value is None else unicodedata.normalize("NFC", str(value).strip())


def class_key(value: object) -> str:
    """A key that is the same for `3`, `3.0` and `3,0`, and for `Cat` and `cat`."""
    text = spelling(value)
    return str(int(whole[1])) if (whole := re.fullmatch(r"([+-]?\d+)(?:[.,]0*)?", text)) else text.casefold()


def match_classes(labels: Iterable[Cell], names: Sequence[str]) -> dict[Cell, int]:
    """For those of one file's distinct labels that name a known class, its place among `names`."""
    labels, exact = list(labels), {spelling(name): place for place, name in enumerate(names)}
    loose = {class_key(name): place for place, name in enumerate(names)}
    in_names, in_labels = Counter(map(class_key, names)), Counter(map(class_key, {*map(spelling, labels)}))
    places = {}
    for label in labels:
        if spelling(label) in exact:
            places[label] = exact[spelling(label)]
        elif in_names[class_key(label)] == in_labels[class_key(label)] == 1:
            places[label] = loose[class_key(label)]
    return places


def counted_classes(labels: Iterable[Cell], names: Sequence[str]) -> dict[Cell, int]:
    """Labels from 0 up may count classes that have names. Empty unless all of them do."""
    keys = {label: class_key(label) for label in labels}
    counts = len({*keys.values()}) == len(keys) and all(
        key.isdecimal() and int(key) < len(names) for key in keys.values()
    )
    return (
        {label: int(key) for label, key in keys.items()}
        if counts and not any(class_key(name).isdigit() for name in names)
        else {}
    )


def with_new_classes(names: Sequence[str], labels: Iterable[Cell]) -> list[str]:
    """`names`, and after them those of one file's labels that are none of them."""
    labels = list(dict.fromkeys(map(spelling, labels)))
    known, new = match_classes(labels, names), []
    # A column of whole numbers that pandas has turned into floats.
    are_floats = all(re.fullmatch(r"-?(0|[1-9]\d*)[.,]0", label) for label in labels)
    for label in labels:
        if label not in known:
            new.append(class_key(label) if are_floats else label)
    return [*names, *new]


def check_one_spelling(labels: Iterable[Cell], where: str) -> None:
    """Within one file, `A` and `a` may be two classes or a slip."""
    seen: dict[str, str] = {}
    for label in map(spelling, labels):
        if seen.setdefault(label.casefold(), label) != label:
            raise InputError(
                f"{where} has both {seen[label.casefold()]!r} and {label!r}. If they are one class, spell them alike. "
                "If they are two, give them names that differ in more than letter case."
            )


def combination_among(names: Sequence[str]) -> str | None:
    """A name that is a list of others, as in a file with several labels a row."""
    parts = {name: [part.strip(" '\"") for part in re.split(r"[,;|]", name.strip("[]"))] for name in names}
    alone = {each[0] for each in parts.values() if len(each) == 1}
    return next((name for name, each in parts.items() if len(alone & {*each}) > 1), None)


def natural_order(name: str) -> tuple[list[str], str]:
    """For sorting, so that `class2` comes before `class10`."""
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", class_key(name))], name


def class_order(wanted: list[str], id2label: Mapping[int, str], owner: str) -> list[int]:
    """Where each wanted class is among a model's, by name."""
    names = [id2label[label] for label in range(len(id2label))]
    if names == wanted:
        return list(range(len(names)))
    places = match_classes(wanted, names)
    if sorted(places.values()) != list(range(len(names))) or len(places) < len(wanted):
        missing = [name for name in wanted if name not in places]
        extra = [name for label, name in enumerate(names) if label not in places.values()]
        raise InputError(
            f"The {owner}'s classes do not match. "
            f"It lacks {missing[:8] or 'none'} and has besides {extra[:8] or 'none'}. "
            "Classes are matched by the names in config.id2label: mend those, or train it on these classes."
        )
    return [places[name] for name in wanted]
