"""Make predictions of a table's columns: binary, a column for each class, or the top class alone."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import logit

from hf_calib.errors import InputError
from hf_calib.io.columns import LABEL_NAMES, NO_HEADER, candidates, names_for, resolve_column
from hf_calib.io.delimited import is_index_column, plain_name
from hf_calib.io.flags import PredictionFormat
from hf_calib.io.labels import check_one_spelling, class_key, match_classes, spelling, with_new_classes
from hf_calib.io.tables import nested_cell
from hf_calib.metrics.predictions import Predictions, Where, checked_logits, checked_probs
from hf_calib.types import Cell

_USUAL_NAMES = {
    "label": ("label", "true_label", "labels", "y_true", "target", "y", "actual", "truth", "ground_truth", "gold"),
    "prediction": ("pred_label", "predicted_label", "predicted", "prediction", "y_pred", "pred"),
    "confidence": ("confidence",),
    "probability": ("probability", "prob", "proba", "probs", "y_prob", "y_score", "score", "p"),
    "quality": ("quality",),
}
_SHOWN_NAMES = {"id": ("id",), "input": ("text", "input", "sentence")}
TWO_CLASSES = (("0", "1"), ("false", "true"), ("no", "yes"), ("negative", "positive"), ("neg", "pos"))
_CLASS_PREFIX = re.compile(r"^(logits?|probability|proba|probs?|p|class|score)(_|(?=\d))")
_SAMPLED_ROWS = 200
EXPECTED = "`label,probability`; `label` and a column for each class; or `true_label,pred_label,confidence`"


def _names(role: str, form: PredictionFormat) -> list[str]:
    return names_for(getattr(form, f"{role}_column"), _USUAL_NAMES[role])


def is_header(plain_names: Sequence[str], form: PredictionFormat) -> bool:
    return len(plain_names) > 1 and bool(
        candidates(plain_names, [*_names("label", form), *_names("quality", form), *LABEL_NAMES])
    )


@dataclass
class PredictionTable:
    name: str
    header: Sequence[str]
    columns: Sequence[Sequence[Cell]]
    where: Where
    form: PredictionFormat
    notes: list[str] = field(default_factory=list)

    def read(self) -> Predictions:
        names = [plain_name(name) for name in self.header]
        if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
            raise InputError(f"{self.name} has more than one column named {repeated[0]!r}. Rename or remove one.")
        self._places = {name: place for place, name in enumerate(self.header)}
        flagged = self._flagged_columns()
        roles = self._roles(flagged)
        if not roles["label"]:
            raise self._unrecognised()
        if not len(self.columns[0]):
            raise InputError(f"{self.name} is empty: it has a header and no rows.")
        self._drop_rows_that_predict_skipped(roles)
        self._drop_rows_with_hidden_labels(roles)
        return self._predictions(roles, flagged)

    def _roles(self, flagged: dict[str, str]) -> dict[str, list[str]]:
        """The columns that could fill each role."""
        roles = {
            role: [name for name in candidates(self.header, _names(role, self.form)) if flagged.get(name, role) == role]
            for role in _USUAL_NAMES
        }
        # The recipes' other names for a label count only where no usual one is there.
        roles["label"] = roles["label"] or [
            name for name in candidates(self.header, LABEL_NAMES) if name not in flagged
        ]
        return roles

    def _drop_rows_that_predict_skipped(self, roles: dict[str, list[str]]) -> None:
        reasons = candidates(self.header, ["reason"])
        if not reasons or len(roles["confidence"]) != 1:
            return
        pairs = zip(
            self.columns[self._places[reasons[0]]], self.columns[self._places[roles["confidence"][0]]], strict=True
        )
        kept = [row for row, (reason, confidence) in enumerate(pairs) if not reason or confidence not in (None, "")]
        if not kept:
            raise InputError(f"{self.name} has no row with a prediction. Its column {reasons[0]!r} says why.")
        if skipped := len(self.columns[0]) - len(kept):
            self.notes.append(
                f"Rows without a prediction are left out: {skipped:,}. The column {reasons[0]!r} says why."
            )
            self._keep(kept)

    def _drop_rows_with_hidden_labels(self, roles: dict[str, list[str]]) -> None:
        """Data sets hide a label as −1. It is a class only if it is also predicted."""
        if len(roles["label"]) != 1 or len(roles["prediction"]) != 1:
            return
        true, said = ([*map(class_key, self._cells(roles[role][0]))] for role in ("label", "prediction"))
        if "-1" in true and "-1" not in said:
            if {*true} == {"-1"}:
                raise InputError(f"{self.name} has no labels: each is -1, which hides one. Give rows with true labels.")
            self.notes.append(f"Rows with the label -1, which means none, are left out: {true.count('-1'):,}.")
            self._keep([row for row, label in enumerate(true) if label != "-1"])

    def _keep(self, rows: list[int]) -> None:
        self.columns, where = [[cells[row] for row in rows] for cells in self.columns], self.where
        self.where = lambda row: where(rows[row])

    def _predictions(self, roles: dict[str, list[str]], flagged: dict[str, str]) -> Predictions:
        classes = self._class_columns(roles, flagged)
        roles = {
            role: [name for name in columns if self._places[name] not in classes] for role, columns in roles.items()
        }
        used = {"label": self._label_column(roles)}
        if classes and self._holds_lists(roles["prediction"]):
            predictions = self._several_labels(used["label"], classes)
        elif classes:
            predictions = self._by_class(used["label"], classes)
        elif roles["probability"] and not (self.form.confidence_column and not self.form.probability_column):
            used |= {role: self._settled(role, roles) for role in ("probability", "prediction") if roles[role]}
            predictions = self._binary(used)
        elif roles["prediction"] and roles["confidence"]:
            used |= {role: self._settled(role, roles) for role in ("prediction", "confidence")}
            predictions = self._top_class(used)
        else:
            raise self._unrecognised()
        return self._with_other_columns(predictions, {*used.values(), *classes})

    def _holds_lists(self, names: list[str]) -> bool:
        return len(names) == 1 and all(
            isinstance(nested_cell(cell), list) for cell in self.columns[self._places[names[0]]]
        )

    def _several_labels(self, label: int, places: list[int]) -> Predictions:
        """As `predict` writes them: a list of labels, and a column with each one's probability."""
        names = [self.header[place].partition("_")[2] for place in places]
        known, truth = (
            {class_key(name): at for at, name in enumerate(names)},
            np.zeros((len(self.columns[0]), len(names))),
        )
        for row, cell in enumerate(self.columns[label]):
            listed = nested_cell(cell)
            for key in filter(None, map(class_key, re.split("[,;|]", cell or "") if listed is None else listed)):
                if key not in known:
                    raise InputError(f"{self.where(row)}: the label {key[:40]!r} has no column of probabilities.")
                truth[row, known[key]] = 1
        probs = np.stack([checked_probs(self._numbers(place), self.where) for place in places], axis=1)
        return Predictions.from_label_logits(logit(probs.clip(1e-15, 1 - 1e-15)), truth, names)

    def _flagged_columns(self) -> dict[str, str]:
        """The role of each column that a flag names."""
        asked = [(role, getattr(self.form, f"{role}_column")) for role in _USUAL_NAMES]
        flagged: dict[str, str] = {}
        for role, name in [*asked, *(("class", name) for name in self.form.class_columns or ())]:
            if name and not candidates(self.header, [name]):
                raise InputError(f"{self.name} has no column {name!r}. Found: {self._listed()}. {NO_HEADER}")
            flagged |= {candidates(self.header, [name])[0]: role} if name else {}
        return flagged

    def _cells(self, name: str) -> list[str]:
        return list(map(str, self.columns[self._places[name]]))

    def _settled(self, role: str, roles: dict[str, list[str]]) -> int:
        possible = [name for name in roles[role] if len(roles[role]) == 1 or self._could_be(role, name)]
        if len(possible) == 1 < len(roles[role]):
            self.notes.append(
                f"The {role} was read from {possible[0]!r}, the only such column whose values could be one."
            )
            return self._places[possible[0]]
        chosen = resolve_column(self.name, role, roles[role], self._cells)
        if len(roles[role]) > 1:
            self.notes.append(f"{' and '.join(map(repr, roles[role]))} hold the same, and {chosen!r} was read.")
        return self._places[chosen]

    def _could_be(self, role: str, name: str) -> bool:
        numbers = self._sample(name)
        numbers = numbers[np.isfinite(numbers)]
        if role in ("label", "prediction"):
            return bool((numbers % 1 == 0).all())
        return len(numbers) > 0 and numbers.min() > -0.01 and numbers.max() < 1.01

    def _label_column(self, roles: dict[str, list[str]]) -> int:
        """A pipeline calls its prediction `label`. A column that only repeats the predictions is not the truth."""
        if not roles["label"]:
            raise self._unrecognised()
        if len(roles["label"]) > 1 and roles["prediction"]:
            said = [self._cells(name) for name in roles["prediction"]]
            others = [name for name in roles["label"] if self._cells(name) not in said]
            if len(others) == 1:
                self.notes.append(
                    f"The true labels were read from {others[0]!r}: the other such column repeats the predictions."
                )
                return self._places[others[0]]
        chosen = self._settled("label", roles)
        self._refuse_echo(self.header[chosen], roles)
        return chosen

    def _refuse_echo(self, label: str, roles: dict[str, list[str]]) -> None:
        """A truth that equals the prediction in every row, beside another column of the same classes."""
        if self.form.label_column or self._cells(label) not in map(self._cells, roles["prediction"]):
            return
        classes = {*map(class_key, self._cells(label))}
        for name in self.header:
            cells = self._cells(name)
            if cells != self._cells(label) and len(classes & {*map(class_key, cells)}) > len({*cells}) / 2:
                raise InputError(
                    f"{self.name}: {label!r} equals the prediction in every row, and {name!r} holds such classes too. "
                    "Say which is the truth with --label_column."
                )

    def _with_other_columns(self, predictions: Predictions, used: set[int]) -> Predictions:
        others = [
            name for name, place in self._places.items() if place not in used and not is_index_column(plain_name(name))
        ]
        shown = {
            role: matches[0] for role, names in _SHOWN_NAMES.items() if len(matches := candidates(others, names)) == 1
        }
        return replace(
            predictions,
            texts={role: self._cells(name) for role, name in shown.items()},
            columns={name.strip(): self.columns[self._places[name]] for name in others},
            notes=tuple(self.notes),
        )

    def _listed(self) -> str:
        return ", ".join(repr(name[:40]) for name in self.header[:20])

    def _unrecognised(self) -> InputError:
        return InputError(
            f"{self.name} needs the columns {EXPECTED}. Found: {self._listed()}. Say which is which with "
            "--label_column, "
            f"and --probability_column, --class_columns, or --prediction_column and --confidence_column. {NO_HEADER}"
        )

    def _sample(self, name: str) -> np.ndarray:
        numbers = (number_in(cell) for cell in self.columns[self._places[name]][:_SAMPLED_ROWS])
        return np.array([np.nan if number is None else number for number in numbers])

    def _class_columns(self, roles: dict[str, list[str]], flagged: dict[str, str]) -> list[int]:
        """The classes' columns: as a flag names them, with a prefix such as `prob_`, or numbers that sum to 1."""
        if self.form.class_columns:
            return [self._places[name] for name, role in flagged.items() if role == "class"]
        if self.form.probability_column or self.form.confidence_column:
            return []
        free = [name for name in self.header if name not in flagged and not is_index_column(plain_name(name))]
        known = {name for columns in roles.values() for name in columns}
        known |= {*candidates(free, [name for names in _SHOWN_NAMES.values() for name in names])}
        prefixed = [name for name in free if name not in known and _CLASS_PREFIX.match(plain_name(name))]
        if len(prefixed) > 1:
            return [self._places[name] for name in prefixed]
        return [self._places[name] for name in self._adding_up_to_one(free, known, roles)]

    def _adding_up_to_one(self, free: list[str], known: set[str], roles: dict[str, list[str]]) -> list[str]:
        samples = {name: sample for name in free if np.isfinite(sample := self._sample(name)).any()}
        labels = {class_key(cell) for name in roles["label"] for cell in self._cells(name)}
        plain = [name for name in samples if name not in known]
        named = [name for name in samples if class_key(name) in labels]
        is_only_reading = len(plain) > 1 and not (roles["probability"] or roles["confidence"])
        for group in sorted((named, plain, _fractions(samples, known, roles)), key=len, reverse=True):
            is_likely = len({*group} & {*named}) > 1 or (group is plain and is_only_reading)
            if is_likely and np.allclose(np.sum([samples[name] for name in group], axis=0), 1, atol=0.0201):
                return group
        # They do not add up, which the check of the probabilities will say.
        return plain if is_only_reading or min(len(plain), len(named)) > 1 else []

    def _numbers(self, place: int) -> np.ndarray:
        try:
            return np.array(self.columns[place], dtype=np.float64)
        except (ValueError, TypeError):
            numbers = [number_in(cell) for cell in self.columns[place]]
        for row, (number, cell) in enumerate(zip(numbers, self.columns[place], strict=True)):
            if number is None:
                fault = f"is {str(cell)[:40]!r}, which is not a number" if str(cell).strip() else "is missing"
                raise InputError(
                    f"{self.where(row)}: {self.header[place].strip()} {fault}. Fill it in, or remove the row."
                )
        return np.array(numbers)

    def _spellings(self, place: int) -> dict[Cell, str]:
        """Each distinct cell of a column of classes, with the class that it stands for."""
        keys = {cell: class_key(cell) for cell in dict.fromkeys(self.columns[place])}
        for cell, key in keys.items():
            if key in ("", "nan"):
                raise InputError(
                    f"{self._first(place, cell)}: {self.header[place].strip()} is missing or NaN. "
                    "Fill it in, or remove the row."
                )
        return keys

    def _first(self, place: int, cell: Cell) -> str:
        return self.where(next(row for row, each in enumerate(self.columns[place]) if each is cell or each == cell))

    def _encoded(self, place: int, by_cell: dict[Cell, int], advice: str) -> np.ndarray:
        for cell in self._spellings(place):
            if cell not in by_cell:
                raise InputError(f"{self._first(place, cell)}: the label {str(cell)[:40]!r} is unknown. {advice}")
        return np.fromiter(map(by_cell.__getitem__, self.columns[place]), np.int64, len(self.columns[place]))

    def _binary(self, roles: dict[str, int]) -> Predictions:
        spellings = self._spellings(roles["label"])
        keys = list(dict.fromkeys(spellings.values()))
        if self.form.positive_label is None:
            pair = max(TWO_CLASSES, key=lambda pair: len({*pair} & {*keys}))
        else:
            positive = class_key(self.form.positive_label)
            pair = (next((key for key in keys if key != positive), "other"), positive)
        advice = (
            f"With one probability, labels are {pair[0]!r} and {pair[1]!r}. For other names, give --positive_label."
        )
        labels = self._encoded(
            roles["label"], {cell: pair.index(key) for cell, key in spellings.items() if key in pair}, advice
        )
        probs = checked_probs(self._numbers(roles["probability"]), self.where)
        if "prediction" in roles and not self.form.probability_column:
            # Some tools write the probability of whichever class they predicted.
            said_no = np.array([class_key(cell) == pair[0] for cell in self.columns[roles["prediction"]]])
            if said_no.any() and probs.min() >= 0.5:
                raise InputError(
                    f"{self.name}: {self.header[roles['probability']]} is never below 0.5, so it seems to be "
                    "that of the predicted class. If so, name it confidence, or give it as --confidence_column. "
                    "If not, give it as --probability_column."
                )
        return Predictions.from_probs(probs, labels, class_names=dict(enumerate(pair)))

    def _by_class(self, label: int, places: list[int]) -> Predictions:
        titles = [self.header[place].strip() for place in places]
        prefixes = [_CLASS_PREFIX.match(plain_name(title)) for title in titles]
        prefix = prefixes[0] if len({each and each[0] for each in prefixes}) == 1 else None
        names = [title[prefix.end() :] if prefix else title for title in titles]
        labels = self._encoded(
            label, self._reading(label, names, titles), f"The classes with a column are: {', '.join(names[:20])}."
        )
        values, class_names = np.stack([self._numbers(place) for place in places], axis=1), dict(enumerate(names))
        if prefix and prefix[1].startswith("logit"):
            return Predictions.from_logits(checked_logits(values, self.where), labels, class_names=class_names)
        read_as = ", ".join(titles[:12]) + (", ..." if len(titles) > 12 else "")
        probs = checked_probs(values, lambda row: f"{self.where(row)} (class columns: {read_as})")
        return Predictions.from_probs(probs, labels, class_names=class_names)

    def _reading(self, label: int, names: list[str], titles: list[str]) -> dict[Cell, int]:
        """The column of each label. Labels name one; or say what its name says; or else count the columns from 0."""
        cells = list(self._spellings(label))
        by_name = max((match_classes(cells, each) for each in (names, titles)), key=len)
        if len({*map(class_key, names)}) == len(names):
            # Against columns that are known, `1` and `1.0` are surely the same.
            by_key = {class_key(name): place for place, name in enumerate(names)}
            by_name = {cell: by_key[class_key(cell)] for cell in cells if class_key(cell) in by_key} | by_name
        if len(by_name) == len(cells) or all(class_key(name).isdigit() for name in names):
            return by_name
        counting = [str(number) for number in range(len(names))]
        for synonyms in [*([] if self.form.class_columns else _synonyms(names, self.form.positive_label)), counting]:
            if {*map(class_key, cells)} <= {*synonyms}:
                meanings = ", ".join(
                    f"{word} is {name!r}" for word, name in list(zip(synonyms, names, strict=True))[:3]
                )
                how = (
                    "count the class columns in order" if synonyms is counting else "were matched to the columns' names"
                )
                self.notes.append(f"The labels {how}: {meanings}{(', and so on' if len(names) > 3 else '')}.")
                return {cell: synonyms.index(class_key(cell)) for cell in cells}
        counted = {cell: int(class_key(cell)) for cell in cells if class_key(cell) in counting}
        return max(by_name, counted, key=len)

    def _top_class(self, roles: dict[str, int]) -> Predictions:
        true, said = list(self._spellings(roles["label"])), list(self._spellings(roles["prediction"]))
        check_one_spelling(true, self.name)
        check_one_spelling(said, self.name)
        if not match_classes(said, list(map(spelling, true))) and len(true) > 1 and len(said) > 1:
            raise InputError(f"{self.name}: no predicted class is among the true labels. Name both in the same way.")
        classes = with_new_classes(with_new_classes([], true), said)
        classes.sort(key=lambda name: (int(name) if name.isdecimal() else -1, name.casefold()))
        labels, predicted = (
            self._encoded(roles[role], match_classes(cells, classes), "")
            for role, cells in (("label", true), ("prediction", said))
        )
        confidence = checked_probs(self._numbers(roles["confidence"]), self.where)
        return Predictions(labels, predicted, confidence, class_names=dict(enumerate(classes)))


def _fractions(samples: dict[str, np.ndarray], known: set[str], roles: dict[str, list[str]]) -> list[str]:
    """A class may be called `id`, `P` or `Y`. Then it holds probabilities, and without it they do not add up."""
    taken = [name for name in known if roles["label"] == [name] or name in roles["confidence"]]
    return [
        name
        for name, sample in samples.items()
        if np.nanmin(sample) >= 0 and np.nanmax(sample) <= 1 and name not in taken
    ]


def _synonyms(names: list[str], positive_label: str | None) -> list[list[str]]:
    """Other words for each of the classes, where their names say which: `positive` is 1, and so is `label_1`."""
    keys = [plain_name(name) for name in names]
    numbered = [re.fullmatch(r"(\D*)(\d+)", key) for key in keys]
    if all(numbered) and len({match[1] for match in numbered if match}) == 1:
        return [[class_key(match[2]) for match in numbered if match]]
    for negative, positive in (keys, keys[::-1]) if len(keys) == 2 else ():
        is_denial = re.fullmatch(rf"(not|non|no)_?{re.escape(positive)}", negative)
        if (negative, positive) in TWO_CLASSES or is_denial:
            return [[pair[key == positive] for key in keys] for pair in TWO_CLASSES]
    if len(keys) == 2 and positive_label is not None and plain_name(positive_label) == keys[0]:
        raise InputError(
            f"The label 1 could mean the positive class, {names[0]!r}, or the second column, {names[1]!r}. "
            "List the columns in the labels' order with --class_columns."
        )
    return []


def number_in(cell: Cell) -> float | None:
    """No probability or logit has thousands, so a comma can only be a decimal one."""
    text = str(cell).strip().replace(",", ".").replace("−", "-")
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return None
