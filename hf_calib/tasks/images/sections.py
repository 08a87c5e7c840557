"""The report's sections on robustness and on distillation."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hf_calib.metrics.table import metric_title
from hf_calib.reporting.names import figure
from hf_calib.reporting.page import Section
from hf_calib.reporting.plots import COLOURS, panels, png
from hf_calib.reporting.tables import Table
from hf_calib.vision.corruptions import FAMILIES

_SEEN = " (seen by MaCS)"
_DIAGNOSTIC_NAMES = {
    "teacher_nonlinearity": "Teacher's non-linearity",
    "student_nonlinearity": "Student's non-linearity",
    "linearity_gain": "Linearity gain",
    "peak_dominance_ratio": "Peak dominance ratio",
    "teacher_student_agreement": "Agreement on clean images",
    "margin": "Mean margin",
    "sensitivity": "Mean local sensitivity",
    "margin_over_sensitivity": "Margin over sensitivity",
}


def robustness_table(found: Mapping[str, Any], by_corruption: bool = True) -> Table:
    models = found["models"]
    first = next(iter(models.values()))
    titles = [f"{model} " * (len(models) > 1) + metric_title(name) for model in models for name in first["mean"]]
    rows = [["mean over severities", *titles]]

    def add(title: str, group: str, key: str | None) -> None:
        parts = [each[group] if key is None else each[group][key] for each in models.values()]
        rows.append([title, *(figure(float(np.mean(value))) for part in parts for value in part.values())])

    add("all corruptions", "mean", None)
    for family in first["by_family"]:
        add(f"all {family}" + _SEEN * (family in found["families_seen_in_training"]), "by_family", family)
        for name in (name for name in FAMILIES[family] if by_corruption and name in first["by_corruption"]):
            add(f"· {name.replace('_', ' ')}", "by_corruption", name)
    return rows


def robustness_sections(found: Mapping[str, Any]) -> list[Section]:
    maps = [(model, name) for name in ("accuracy", "ece") for model in found["models"]]
    picture, axes = panels(1, len(maps), (2.2 + 2.4 * len(maps), 5.6), sharey=True)
    for each, (model, name) in zip(axes, maps, strict=True):
        cells = found["models"][model]["by_corruption"]
        values = np.array([row[name] for row in cells.values()])
        each.imshow(values, cmap="Blues" if name == "accuracy" else "Oranges", vmin=0, vmax=1, aspect="auto")
        for (row, column), value in np.ndenumerate(values):
            each.text(
                column,
                row,
                f"{value:.2f}",
                ha="center",
                va="center",
                fontsize=7,
                color="white" if value > 0.6 else "black",
            )
        seen = {name for family in found["families_seen_in_training"] for name in FAMILIES[family]}
        each.set_yticks(range(len(cells)), [name.replace("_", " ") + " *" * (name in seen) for name in cells])
        each.set_xticks(range(5), ["1", "2", "3", "4", "5"])
        each.set(xlabel="severity", title=f"{model} " * (len(found["models"]) > 1) + metric_title(name))
        each.grid(False)
    remark = " MaCS trained on the families marked *, so they are no independent test." * bool(
        found["families_seen_in_training"]
    )
    explanation = (
        f"{found['images']:,} images for each cell; so few inflate ECE. {found['strengths']}{remark}"
        if found["images"] < 1000
        else f"{found['strengths']}{remark}"
    )
    return [Section("Under corruptions", explanation, png(picture), robustness_table(found))]


def diagnostics_table(figures: Mapping[str, float]) -> Table:
    return [["", "value"], *([_DIAGNOSTIC_NAMES[name], figure(value)] for name, value in figures.items())]


def sensitivity_section(figures: Mapping[str, float]) -> Section:
    explanation = (
        "The margin is the true class's logit less the next best, and the sensitivity the length of its gradient, for "
        "pixels in [0, 1]. Their ratio estimates how far an image can move before the decision changes. "
        "It is no certificate, and a mistake counts as a negative margin."
    )
    return Section("Margin and sensitivity", explanation, table=diagnostics_table(figures))


def linearity_section(figures: Mapping[str, float], curves: Mapping[str, Any]) -> Section:
    picture, (left, right) = panels(1, 2)
    for (name, title), colour in zip(
        (("teacher_nonlinearity", "teacher"), ("student_nonlinearity", "student"), ("linearity_gain", "gain")),
        COLOURS,
        strict=False,
    ):
        if name in curves:
            left.plot(curves["lambda"], curves[name], ".-", color=colour, label=title)
    left.set(xlabel="λ, the first image's share", ylabel="non-linearity (nats)")
    left.legend(fontsize="small")
    right.plot(curves["lambda"], curves["dominance_ratio"], ".-", color=COLOURS[0])
    right.axhline(1, color="grey", linestyle="--")
    right.set(xlabel="λ, the first image's share", ylabel="teacher's dominance ratio", ylim=(0, None))
    explanation = (
        "Non-linearity is how far the prediction for a mixed image lies from the same mix of the two "
        "predictions. Where "
        "the dominance ratio is above 1, the teacher's confusion outweighs the ambiguity of the mixed label."
    )
    return Section("Between two images", explanation, png(picture), diagnostics_table(figures))


def side_by_side_section(results: Mapping[str, float], student: str) -> Section:
    rows = [
        [metric_title(name), *(figure(results[f"{prefix}_{name}"]) for prefix in ("teacher", student))]
        for name in ("accuracy", "confidence", "ece", "nll")
    ]
    return Section("Teacher and student", table=[["", "teacher", "student"], *rows])
