"""A metric is one record: its name, title, direction, explanation and function."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from hf_calib.metrics.intervals import Estimate

HIGHER, LOWER, NEITHER = 1, -1, 0
Function = TypeVar("Function", bound=Callable[[Any], Estimate | None])


class Metric(NamedTuple):
    """`better` is 1 where more is better, -1 where less is, and 0 where it only describes."""

    title: str
    better: int
    explanation: str
    function: Callable[[Any], Estimate | None] | None = None


# The trainer logs the loss, which predictions cannot give.
REGISTERED = {"loss": Metric("Loss", LOWER, "What training minimises. With smoothing it is not the NLL.")}


def metric(title: str, better: int, explanation: str) -> Callable[[Function], Function]:
    """Make a method of `Measures` a metric, under the method's name. It returns None where it does not apply.

    Example:
        @metric("Error rate", LOWER, "The share of answers that are wrong.")
        def error_rate(self) -> Estimate:
            return self.rate(self.decided != self.predictions.labels)
    """

    def register(function: Function) -> Function:
        REGISTERED[function.__name__] = Metric(title, better, explanation, function)
        return function

    return register
