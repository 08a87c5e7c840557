"""Figures, as PNG bytes. None of them shows a user's text, which stays in the page's tables."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from hf_calib.metrics.calibration import Reliability
from hf_calib.metrics.decisions import RiskCoverage
from hf_calib.metrics.predictions import Predictions

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7")  # Distinct under colour blindness.
_MOST_POINTS = 1000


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


def reliability_diagram(versions: Mapping[str, Reliability]) -> bytes:
    size = (3.6 * len(versions) + 0.8, 4.8)
    figure, axes = panels(2, len(versions), size, sharex=True, sharey="row", squeeze=False, height_ratios=(3, 1))
    for (title, bins), (top, bottom), colour in zip(versions.items(), axes.T, COLOURS, strict=False):
        top.plot([0, 1], [0, 1], "--", color="grey", linewidth=1)
        top.text(0.03, 0.96, "underconfident", color="grey", va="top")
        top.text(0.97, 0.03, "overconfident", color="grey", ha="right")
        bars = None if bins.low is None else np.abs([bins.low, bins.high] - bins.accuracy)
        top.errorbar(
            bins.confidence,
            bins.accuracy,
            bars,
            fmt="o-",
            color=colour,
            markersize=4,
            capsize=2,
            linewidth=1,
            clip_on=False,
        )
        top.set(title=title, xlim=(0, 1), ylim=(0, 1))
        width = 1 / len(bins.counts)
        bottom.bar(np.arange(len(bins.counts)) * width + width / 2, bins.counts, 0.9 * width, color=colour, log=True)
        bottom.set(xlabel="confidence", ylim=(0.5, 2 * max(each.counts.max() for each in versions.values())))
    axes[0, 0].set_ylabel("accuracy")
    axes[1, 0].set_ylabel("count")
    return png(figure)


def training_curves(history: Sequence[Mapping[str, Any]]) -> bytes | None:
    logged = {name for entry in history for name in entry}
    if "loss" not in logged:
        return None

    def draw(axes: Any, name: str, label: str, style: str, **options: Any) -> None:
        if name in logged:
            points = [(entry["step"], entry[name]) for entry in history if name in entry]
            axes.plot(*zip(*points, strict=True), style, label=label, **options)

    across = 2 if "eval_accuracy" in logged else 1
    figure, (row,) = panels(1, across, (2 + 3 * across, 3.4), sharex=True, squeeze=False)
    for name, title, colour in zip(("loss", "nll"), ("loss", "NLL"), COLOURS, strict=False):
        draw(row[0], name, f"training {title}", ".-", color=colour)
        draw(row[0], f"eval_{name}", f"validation {title}", "s--", color=colour, markerfacecolor="white")
    for name, colour in zip(("accuracy", "confidence"), COLOURS[2:], strict=True):
        draw(row[-1], f"eval_{name}", f"validation {name}", "s--", color=colour)
    for axes, unit in zip(row, ("nats", ""), strict=False):
        axes.set(xlabel="step", ylabel=unit)
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.legend(fontsize="small")
    return png(figure)


def calibration_by_token(found: Predictions) -> bytes:
    assert found.example is not None
    position = np.arange(len(found.labels)) - np.searchsorted(found.example, found.example) + 1
    known = found.count_in_training
    frequency = np.bincount(found.labels)[found.labels] if known is None else known
    groups = {
        "position among the row's targets": (position, 2),
        f"occurrences of the true token in {'these data' if known is None else 'training'}": (frequency, 4),
    }
    figure, pair = panels(1, 2, (8, 3.8), sharey=True)
    for axes, (title, (values, base)) in zip(pair, groups.items(), strict=True):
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
    pair[0].legend(fontsize="small")
    return png(figure)


def _thinned(count: int) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, _MOST_POINTS).astype(int))


def risk_coverage_curves(curves: Mapping[str, RiskCoverage]) -> bytes:
    figure, axes = panels(size=(5.5, 3.2))
    for (name, curve), colour in zip(curves.items(), COLOURS, strict=False):
        kept = _thinned(len(curve.risk))
        axes.plot(curve.coverage[kept], curve.risk[kept], ".-" if len(kept) < 50 else "-", color=colour, label=name)
    axes.set(
        xlabel="share answered, most confident first", ylabel="error rate among them", xlim=(0, 1.01), ylim=(0, None)
    )
    if len(curves) > 1:
        axes.legend()
    return png(figure)


def threshold_sweep(sweep: Any, chosen: float) -> bytes:
    figure, axes = panels(size=(5.5, 3.2))
    kept = _thinned(len(sweep.thresholds))
    for name, colour in zip(("precision", "recall", "F1"), COLOURS, strict=False):
        axes.step(sweep.thresholds[kept], getattr(sweep, name.lower())[kept], where="pre", color=colour, label=name)
    axes.axvline(chosen, color="grey", linestyle="--", label="chosen")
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
