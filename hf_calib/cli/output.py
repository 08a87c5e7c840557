"""The gates of a CI job, and the status that they give a command."""

import operator
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hf_calib.errors import InputError
from hf_calib.metrics.answers import ANSWER_TITLES
from hf_calib.metrics.names import METRICS
from hf_calib.types import Json, Settings

FAILED_STATUS = 3  # Bad input has 1, and bad flags 2.
_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_RULE = re.compile(r"\s*([a-z0-9_.]+)\s*(<=|>=|<|>)\s*([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*")
_OUTCOMES = (
    "abstention.error",
    "abstention.accepted_share",
    "sets.coverage",
    "sets.mean_size",
    "sets.worst_class_coverage",
)


@dataclass(frozen=True)
class Gate:
    """`keys` lead to the figure in a report's JSON."""

    rule: str
    keys: tuple[str, ...]
    comparison: str
    limit: float

    @classmethod
    def parse(cls, rule: str) -> "Gate":
        if not (parts := _RULE.fullmatch(rule.casefold())):
            raise InputError(
                f"--require {rule!r} is not a name, one of <=, >=, < and >, and a number. Write it in quotes, as "
                '"ece<=0.02".'
            )
        name, keys = parts[1], tuple(parts[1].split("."))
        if (
            keys[0] in ("answers", "words")
            and keys[1:2]
            and keys[1] in ANSWER_TITLES
            and keys[2:] in ((), ("low",), ("high",))
        ):
            keys = (keys[0], "metrics", keys[1], *(keys[2:] or ["value"]))
        elif name not in _OUTCOMES:
            metric, _, end = re.sub(r"^repaired[._]", "", name).partition(".")
            if metric not in METRICS or end not in ("", "low", "high"):
                raise InputError(
                    f"--require {rule!r}: there is no figure {name!r}. Choose from "
                    f"{', '.join([*METRICS, *_OUTCOMES, 'answers.ece'])}. "
                    "A metric may have repaired_ before it, and .low or .high, for an end of its interval, after it."
                )
            keys = (*(["repair"] if name.startswith("repaired") else []), "metrics", metric, end or "value")
        return cls(rule.strip(), keys, parts[2], float(parts[3]))

    def check(self, report: Settings) -> Json:
        """A figure that is undefined fails."""
        value: Any = report
        for key in self.keys:
            if key not in value:
                raise InputError(
                    f"--require {self.rule!r}: this report has no {key}. See which figures it has with --json."
                )
            value = value[key]
        return {
            "rule": self.rule,
            "value": value,
            "passed": value is not None and _COMPARISONS[self.comparison](value, self.limit),
        }


def close_gates(checked: Sequence[Json]) -> None:
    """Say how each gate went, apart from any JSON, and end the program if one failed."""
    sys.stdout.flush()
    for gate in checked:
        value = "undefined" if gate["value"] is None else f"{gate['value']:.6g}"
        print(f"{'Passed' if gate['passed'] else 'FAILED'}: {gate['rule']} (it is {value})", file=sys.stderr)
    if not all(gate["passed"] for gate in checked):
        sys.exit(FAILED_STATUS)
