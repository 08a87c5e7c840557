"""Metrics by name, and how their figures are written. Importing a file of measures registers its metrics."""

from hf_calib.metrics import classes, entities, texts  # noqa: F401
from hf_calib.metrics.answers import ANSWER_TITLES
from hf_calib.metrics.intervals import Estimate
from hf_calib.metrics.measures import NEITHER, REGISTERED

METRICS = REGISTERED
SMALL_ERROR = 0.02


def better(key: str) -> int:
    """The direction of a metric, whatever its prefix: `eval_wiki_ece_classwise` is known by its end. 0 if unknown."""
    endings = [name for name in METRICS if key == name or key.endswith(f"_{name}")]
    return METRICS[max(endings, key=len)].better if endings else NEITHER


def metric_title(name: str) -> str:
    level, _, own = name.partition("_")
    if level in ("answers", "words", "sentences") and own in ANSWER_TITLES:
        return f"{level.capitalize()}: {ANSWER_TITLES[own]}"
    return METRICS[name].title if name in METRICS else name


def percent(share: float) -> str:
    """With a decimal only near the ends, where a whole number would say 0 or 100."""
    return f"{share:.0%}" if 0.02 <= share <= 0.98 or share in (0, 1) else f"{share:.1%}"


def figure(value: float | None, name: str = "") -> str:
    if value is None:
        return "undefined"
    if abs(value) >= 1e9:
        return f"{value:.3g}"
    return f"{value:,.2f}" if name in ("perplexity", "bleu", "chrf", "rouge1", "rouge2", "rouge_l") else f"{value:.4f}"


def interval(low: float | None, high: float | None, name: str = "") -> str:
    return "" if low is None else f"[{figure(low, name)}, {figure(high, name)}]"


def in_words(estimate: Estimate, form: str = ".3f") -> str:
    bounds = "" if estimate.low is None else f" ({estimate.low:{form}} to {estimate.high:{form}})"
    return "undefined" if estimate.value is None else f"{estimate.value:{form}}{bounds}"
