"""Look a metric up by its name. Importing a file of measures registers its metrics."""

from hf_calib.metrics import classes, entities, texts  # noqa: F401
from hf_calib.metrics.answers import ANSWER_TITLES
from hf_calib.metrics.measures import NEITHER, REGISTERED

METRICS = REGISTERED


def better(key: str) -> int:
    """The direction of a metric, whatever its prefix: `eval_wiki_ece_classwise` is known by its end. 0 if unknown."""
    endings = [name for name in METRICS if key == name or key.endswith(f"_{name}")]
    return METRICS[max(endings, key=len)].better if endings else NEITHER


def metric_title(name: str) -> str:
    level, _, own = name.partition("_")
    if level in ("answers", "words", "sentences") and own in ANSWER_TITLES:
        return f"{level.capitalize()}: {ANSWER_TITLES[own]}"
    return METRICS[name].title if name in METRICS else name
