"""Figures, as PNG bytes. None of them shows a user's text, which stays in the page's tables."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from hf_calib.metrics.calibration import Reliability
from hf_calib.metrics.decisions import RiskCoverage
from hf_calib.metrics.predictions import Predictions, Sentences
from hf_calib.types import Settings

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7")  # Distinct under colour blindness.
_MOST_POINTS, _FEWEST_IN_A_BIN = 1000, 5
# Narrow enough to be read on a phone.
_SMALL, _MEDIUM = (3.8, 3.1), (4.6, 3.2)


def panels(rows: int = 1, columns: int = 1, size: tuple[float, float] = (8, 3.4), **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots(rows, columns, **options)
    for each in figure.axes:
        each.spines[["top", "right"]].set_visible(False)
        each.grid(alpha=0.25)
        each.set_axisbelow(True)
    return figure, axes


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110, metadata={"Software": None})
    return buffer.getvalue()


def reliability_diagram(
    versions: Mapping[str, Reliability], of_positive_class: bool = False, first_colour: int = 0
) -> bytes:
    return png(reliability_figure(versions, of_positive_class, first_colour))


def reliability_figure(
    versions: Mapping[str, Reliability],
    of_positive_class: bool = False,
    first_colour: int = 0,
    xlabel: str = "confidence",
) -> Figure:
    size = (3.3 * len(versions) + 0.5, 4.4)
    figure, axes = panels(2, len(versions), size, sharex=True, sharey="row", squeeze=False, height_ratios=(3, 1))
    above, below = ("says too little", "says too much") if of_positive_class else ("underconfident", "overconfident")
    for (title, bins), (top, bottom), colour in zip(versions.items(), axes.T, COLOURS[first_colour:], strict=False):
        # A bin of one or two rows would draw a spike that means nothing. Its bar still shows.
        filled = bins.counts >= np.clip(bins.counts.sum() // 100, 1, _FEWEST_IN_A_BIN)
        said, happened = bins.confidence[filled], bins.accuracy[filled]
        top.plot([0, 1], [0, 1], "--", color="grey", linewidth=1)
        top.text(0.03, 0.96, above, color="grey", va="top")
        top.text(0.97, 0.03, below, color="grey", ha="right")
        if bins.low is not None and bins.high is not None:
            top.fill_between(said, bins.low[filled], bins.high[filled], color=colour, alpha=0.18, linewidth=0)
            top.vlines(said, bins.low[filled], bins.high[filled], color=colour, alpha=0.4, linewidth=1)
        top.plot(said, happened, "o-", color=colour, markersize=4, linewidth=1, clip_on=False)
        top.set(title=title, xlim=(0, 1), ylim=(0, 1))
        width = 1 / len(bins.counts)
        bottom.bar(np.arange(len(bins.counts)) * width + width / 2, bins.counts, 0.9 * width, color=colour, log=True)
        bottom.set(
            xlabel="probability given to the positive class" if of_positive_class else xlabel,
            ylim=(0.5, 2 * max(each.counts.max() for each in versions.values())),
        )
    axes[0, 0].set_ylabel("share that is positive" if of_positive_class else "share that is right")
    axes[1, 0].set_ylabel("count")
    return figure


def training_curves(history: Sequence[Settings]) -> list[bytes]:
    """A picture for the losses, one for accuracy and confidence, and one for ε, each if it was logged."""
    logged, pictures = {name for entry in history for name in entry}, []
    groups = {
        "nats": {
            "loss": "training loss",
            "eval_loss": "validation loss",
            "nll": "training NLL",
            "eval_nll": "validation NLL",
        },
        "share": {"eval_accuracy": "validation accuracy", "eval_confidence": "validation confidence"},
        "ε": {"smoothing": "label smoothing"},
    }
    for unit, labels in groups.items() if "loss" in logged else ():
        if len({entry[name] for entry in history for name in labels if name in entry}) < 2:  # Nothing, or a flat line.
            continue
        figure, axes = panels(size=_SMALL)
        colours = dict(zip(dict.fromkeys(name.removeprefix("eval_") for name in labels), COLOURS, strict=False))
        for name in (name for name in labels if name in logged):
            points = [(entry["step"], entry[name]) for entry in history if name in entry]
            style = "s--" if name.startswith("eval_") else ".-"
            axes.plot(*zip(*points, strict=True), style, label=labels[name], color=colours[name.removeprefix("eval_")])
        axes.set(xlabel="step", ylabel=unit, ylim=(0, None) if unit == "ε" else None)
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.legend(fontsize="small")
        pictures.append(png(figure))
    return pictures


def kept_quality(sentences: Sentences) -> bytes:
    figure, axes = panels(size=_MEDIUM)
    count = len(sentences.quality)
    kept = _thinned(count)
    kept = kept[kept + 1 >= count / 10]
    orders = {
        "by confidence": sentences,
        "by true quality, the best possible": Sentences(sentences.quality, sentences.quality),
    }
    for (label, ordered), colour in zip(orders.items(), COLOURS, strict=False):
        axes.plot(1 - (kept + 1) / count, ordered.kept_quality()[kept], color=colour, label=label)
    axes.axhline(sentences.quality.mean(), color="grey", linestyle="--", label="at random")
    axes.set(xlabel="share dropped", ylabel="mean quality of the rest", xlim=(0, 0.9))
    axes.legend(fontsize="small")
    return png(figure)


def calibration_by_token(found: Predictions) -> list[bytes]:
    assert found.example is not None
    position = np.arange(len(found.labels)) - np.searchsorted(found.example, found.example) + 1
    known = found.count_in_training
    frequency = np.bincount(found.labels)[found.labels] if known is None else known
    groups = {
        "position among the row's targets": (position, 2),
        f"occurrences of the true token in {'these data' if known is None else 'training'}": (frequency, 4),
    }
    pictures = []
    for title, (values, base) in groups.items():
        figure, axes = panels(size=(3.8, 3.8))
        starts = np.append(0, base ** np.arange(int(np.log(max(1, values.max())) / np.log(base)) + 2))
        used, group = np.unique(np.searchsorted(starts, values, "right") - 1, return_inverse=True)
        sizes = np.bincount(group)
        for name, each, colour in (
            ("accuracy", found.correct, COLOURS[2]),
            ("confidence", found.confidence, COLOURS[3]),
        ):
            axes.plot(np.bincount(group, each) / sizes, "o-", color=colour, label=name)
        spans = [
            f"{starts[at]:,}" + (f"–{starts[at + 1] - 1:,}" if starts[at + 1] - 1 > starts[at] else "") for at in used
        ]
        axes.set_xticks(
            range(len(used)),
            [f"{span} (n={size:,})" for span, size in zip(spans, sizes, strict=True)],
            rotation=40,
            ha="right",
            fontsize="x-small",
        )
        axes.set(xlabel=title, ylim=(0, 1.02))
        axes.legend(fontsize="small")
        pictures.append(png(figure))
    return pictures


def _thinned(count: int) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, _MOST_POINTS).astype(int))


def risk_coverage_curves(curves: Mapping[str, RiskCoverage], marks: tuple[float, float] | None = None) -> bytes:
    """`marks` are the error that was allowed, and the share that its threshold accepts."""
    figure, axes = panels(size=_MEDIUM)
    for (name, curve), colour in zip(curves.items(), COLOURS, strict=False):
        kept = _thinned(len(curve.risk))
        axes.plot(curve.coverage[kept], curve.risk[kept], ".-" if len(kept) < 50 else "-", color=colour, label=name)
    if marks is not None:
        axes.axhline(marks[0], color=COLOURS[1], linestyle="--", label="error allowed")
        axes.axvline(marks[1], color="grey", linestyle=":", label="share accepted")
    axes.set(
        xlabel="share answered, most confident first", ylabel="error rate among them", xlim=(0, 1.01), ylim=(0, None)
    )
    if len(curves) > 1 or marks:
        axes.legend(fontsize="small")
    return png(figure)


def threshold_sweep(sweep: Any, marked: float, label: str) -> bytes:
    figure, axes = panels(size=_MEDIUM)
    kept = _thinned(len(sweep.thresholds))
    for name, colour in zip(("precision", "recall", "F1"), COLOURS, strict=False):
        axes.step(sweep.thresholds[kept], getattr(sweep, name.lower())[kept], where="pre", color=colour, label=name)
    axes.axvline(marked, color="grey", linestyle="--", label=label)
    axes.set(xlabel="threshold", xlim=(0, 1), ylim=(0, 1.02))
    axes.legend(fontsize="small")
    return png(figure)


def confusion_picture(matrix: np.ndarray) -> bytes:
    figure, axes = panels(size=(5.5, 4.6))
    picture = axes.imshow(matrix / np.maximum(1, matrix.sum(1, keepdims=True)), cmap="Blues", vmin=0, vmax=1)
    axes.grid(False)
    axes.set(xlabel="predicted class, numbered from 0", ylabel="true class")
    figure.colorbar(picture, label="share of the true class")
    return png(figure)
