"""Make predictions of a table's columns: binary, a column for each class, or the top class alone."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hf_calib.data.delimited import is_index_column, plain_name
from hf_calib.data.labels import check_one_spelling, class_key
from hf_calib.errors import InputError
from hf_calib.metrics.checks import Where, checked_logits, checked_probs
from hf_calib.metrics.predictions import Predictions

_ROLES = {
    "label": ("label", "true_label", "labels", "y_true", "target", "y"),
    "predicted": ("pred_label", "predicted_label", "predicted", "prediction", "y_pred", "pred"),
    "confidence": ("confidence",),
    "probability": ("probability", "prob", "proba", "probs", "y_prob", "y_score", "score", "p"),
    "id": ("id",),
    "input": ("text", "input", "sentence"),
}
TWO_CLASSES = (("0", "1"), ("false", "true"), ("no", "yes"), ("negative", "positive"))
_CLASS_PREFIX = re.compile(r"^(logits?|probability|proba|probs?|p|class|score)(_|(?=\d))")
EXPECTED = "`label,probability`; `label` and a column for each class; or `true_label,pred_label,confidence`"


def is_header(plain_names: Sequence[str]) -> bool:
    return len(plain_names) > 1 and any(name in _ROLES["label"] for name in plain_names)


@dataclass
class PredictionTable:
    name: str
    header: Sequence[str]
    columns: Sequence[Sequence[Any]]
    where: Where
    positive_label: str | None = None

    def predictions(self) -> Predictions:
        names = [plain_name(name) for name in self.header]
        repeated = [name for name in names if name and names.count(name) > 1]
        if repeated:
            raise InputError(f"{self.name} has more than one column named {repeated[0]!r}. Rename or remove one.")
        found = {
            role: next((names.index(each) for each in options if each in names), None)
            for role, options in _ROLES.items()
        }
        roles = {role: place for role, place in found.items() if place is not None}
        others = [
            place for place, name in enumerate(names) if place not in roles.values() and not is_index_column(name)
        ]
        if "label" not in roles:
            raise self._unrecognised()
        if not len(self.columns[0]):
            raise InputError(f"{self.name} is empty: it has a header and no rows.")
        texts: dict[str, list[str]] = {
            role: list(map(str, self.columns[roles[role]])) for role in ("id", "input") if role in roles
        }
        classes = self._class_columns(others, roles["label"])
        if classes:
            return self._by_class(roles["label"], classes, texts)
        if "probability" in roles:
            return self._binary(roles, texts)
        if "predicted" in roles and "confidence" in roles:
            return self._top_class(roles, texts)
        raise self._unrecognised()

    def _unrecognised(self) -> InputError:
        listed = ", ".join(repr(name[:40]) for name in self.header[:20])
        return InputError(f"{self.name} needs the columns {EXPECTED}. Found: {listed}.")

    def _class_columns(self, others: list[int], label: int) -> list[int]:
        """Those with a prefix such as `prob_`, or else all remaining ones that hold numbers."""
        prefixed = [place for place in others if _CLASS_PREFIX.match(plain_name(self.header[place]))]
        if len(prefixed) > 1:
            return prefixed
        numeric = [place for place in others if any(_number(cell) is not None for cell in self.columns[place][:20])]
        plain = {plain_name(name) for name in self.header}
        has_other_layout = plain & {*_ROLES["probability"], "confidence"}
        named_as_labels = {class_key(self.header[place]) for place in numeric} >= set(
            map(class_key, self.columns[label][:200])
        )
        return numeric if len(numeric) > 1 and (named_as_labels or not has_other_layout) else []

    def _numbers(self, place: int) -> np.ndarray:
        try:
            return np.array(self.columns[place], dtype=np.float64)
        except (ValueError, TypeError):
            numbers = [_number(cell) for cell in self.columns[place]]
        for row, (number, cell) in enumerate(zip(numbers, self.columns[place], strict=True)):
            if number is None:
                fault = f"is {str(cell)[:40]!r}, which is not a number" if str(cell).strip() else "is missing"
                raise InputError(
                    f"{self.where(row)}: {self.header[place].strip()} {fault}. Fill it in, or remove the row."
                )
        return np.array(numbers)

    def _spellings(self, place: int) -> dict[Any, str]:
        """Each distinct cell of a column of classes, with the class that it stands for."""
        keys = {cell: class_key(cell) for cell in dict.fromkeys(self.columns[place])}
        for cell, key in keys.items():
            if key in ("", "nan"):
                raise InputError(
                    f"{self._first(place, cell)}: {self.header[place].strip()} is missing or NaN. "
                    "Fill it in, or remove the row."
                )
        return keys

    def _first(self, place: int, cell: Any) -> str:
        return self.where(next(row for row, each in enumerate(self.columns[place]) if each is cell or each == cell))

    def _encoded(self, place: int, classes: Sequence[str], advice: str) -> np.ndarray:
        numbers, spellings = {key: number for number, key in enumerate(classes)}, self._spellings(place)
        for cell, key in spellings.items():
            if key not in numbers:
                raise InputError(f"{self._first(place, cell)}: the label {str(cell)[:40]!r} is unknown. {advice}")
        by_cell = {cell: numbers[key] for cell, key in spellings.items()}
        return np.fromiter(map(by_cell.__getitem__, self.columns[place]), np.int64, len(self.columns[place]))

    def _binary(self, roles: dict[str, int], texts: dict[str, list[str]]) -> Predictions:
        keys = list(dict.fromkeys(self._spellings(roles["label"]).values()))
        if self.positive_label is None:
            pair = max(TWO_CLASSES, key=lambda pair: len({*pair} & {*keys}))
        else:
            positive = class_key(self.positive_label)
            pair = (next((key for key in keys if key != positive), "other"), positive)
        advice = (
            f"With one probability, labels are {pair[0]!r} and {pair[1]!r}. For other names, give --positive_label."
        )
        labels = self._encoded(roles["label"], pair, advice)
        probs = checked_probs(self._numbers(roles["probability"]), self.where)
        if "predicted" in roles:
            # Some tools write the probability of whichever class they predicted.
            said_no = np.array([class_key(cell) == pair[0] for cell in self.columns[roles["predicted"]]])
            if said_no.any() and probs.min() >= 0.5:
                raise InputError(
                    f"{self.name}: {self.header[roles['probability']]} is never below 0.5, so it seems to be "
                    "that of the "
                    "predicted class. If so, name it confidence. If not, remove the column of predictions."
                )
        return Predictions.from_probs(probs, labels, class_names=dict(enumerate(pair)), texts=texts)

    def _by_class(self, label: int, places: list[int], texts: dict[str, list[str]]) -> Predictions:
        titles = [self.header[place].strip() for place in places]
        prefixes = [_CLASS_PREFIX.match(plain_name(title)) for title in titles]
        prefix = prefixes[0] if len({each and each[0] for each in prefixes}) == 1 else None
        names = [title[prefix.end() :] if prefix else title for title in titles]
        found, classes = set(self._spellings(label).values()), [class_key(name) for name in names]
        # Labels name a column, with or without its prefix, or else count the columns from 0.
        readings = [classes, [class_key(title) for title in titles]]
        readings += [] if all(name.isdigit() for name in classes) else [[str(number) for number in range(len(names))]]
        reading = max(readings, key=lambda reading: len(found & set(reading)))
        labels = self._encoded(label, reading, f"The classes with a column are: {', '.join(names[:20])}.")
        values, details = (
            np.stack([self._numbers(place) for place in places], axis=1),
            {"class_names": dict(enumerate(names)), "texts": texts},
        )
        if prefix and prefix[1].startswith("logit"):
            return Predictions.from_logits(checked_logits(values, self.where), labels, **details)
        read_as = ", ".join(titles[:12]) + ", ..." * (len(titles) > 12)
        probs = checked_probs(values, lambda row: f"{self.where(row)} (class columns: {read_as})")
        return Predictions.from_probs(probs, labels, **details)

    def _top_class(self, roles: dict[str, int], texts: dict[str, list[str]]) -> Predictions:
        true, said = self._spellings(roles["label"]), self._spellings(roles["predicted"])
        check_one_spelling(true, self.name)
        check_one_spelling(said, self.name)
        if not set(true.values()) & set(said.values()) and len(true) > 1 and len(said) > 1:
            raise InputError(f"{self.name}: no predicted class is among the true labels. Name both in the same way.")
        shown = {key: key if key.lstrip("-").isdigit() else str(cell).strip() for cell, key in (said | true).items()}
        classes = sorted(shown, key=lambda key: (int(key) if key.isdigit() else -1, key))
        labels, predicted = (self._encoded(roles[role], classes, "") for role in ("label", "predicted"))
        confidence = checked_probs(self._numbers(roles["confidence"]), self.where)
        return Predictions(
            labels, predicted, confidence, class_names=dict(enumerate(map(shown.__getitem__, classes))), texts=texts
        )


def _number(cell: Any) -> float | None:
    """No probability or logit has thousands, so a comma can only be a decimal one."""
    text = str(cell).strip().replace(",", ".").replace("−", "-")
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return None
