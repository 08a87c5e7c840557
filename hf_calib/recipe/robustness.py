"""Measure image classifiers under the common corruptions and near their inputs, and show the result."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from hf_calib.calibration.results import PREFIXES
from hf_calib.data.images import ProcessedImages, pixel_values
from hf_calib.data.models import is_sharded
from hf_calib.data.source import seeded
from hf_calib.errors import InputError
from hf_calib.io.atomic import json_text
from hf_calib.metrics.meter import CalibrationMeter
from hf_calib.metrics.names import figure, metric_title
from hf_calib.modeling import ranks
from hf_calib.recipe.recipe import Recipe
from hf_calib.reporting.page import Section
from hf_calib.reporting.plots import COLOURS, panels, png
from hf_calib.reporting.tables import Table, text_table
from hf_calib.tasks.image_models import as_classifier, image_batches, sample_of
from hf_calib.tasks.options import ImageOptions
from hf_calib.types import Json, Processor, Settings
from hf_calib.vision import corruptions
from hf_calib.vision.corruptions import FAMILIES
from hf_calib.vision.diagnostics import margin_and_sensitivity
from hf_calib.vision.pixels import PixelFormat

_MEASURES = ("accuracy", "nll", "ece")
_DEFAULT_IMAGES, _IMAGES_AT_ONCE = 200, 64

LogitsOfImages = Callable[[list[Image.Image]], Tensor]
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


def predictor(model: PreTrainedModel, processor: Processor) -> LogitsOfImages:
    classify = as_classifier(model)
    return lambda pictures: classify(pixel_values(processor, pictures))


def families_trained_on(objective: Settings) -> list[str]:
    """The families of corruption that training applied: MaCS's consistency term adds noise and blur."""
    perturbs = objective.get("macs") and objective["consistency_weight"]
    return [
        family
        for family, setting in (("noise", "macs_noise_std"), ("blur", "macs_blur_sigma"))
        if perturbs and objective[setting]
    ]


@torch.no_grad()
def measure_under_corruptions(
    predictors: Mapping[str, LogitsOfImages],
    rows: ProcessedImages | None,
    names: list[str],
    options: ImageOptions,
    seen: list[str],
    quiet: bool,
) -> Json:
    """Each measure is taken for each corruption and severity, and then averaged."""
    if options.corruptions_dir:
        official_labels = corruptions.official_files(Path(options.corruptions_dir))[1]
        if official_labels.max() + 1 != len(names):
            raise InputError(
                f"{options.corruptions_dir} has {official_labels.max() + 1} classes, and the model {len(names)}."
            )
        # CIFAR numbers its classes in alphabetical order.
        order = (
            np.arange(len(names)) if all(map(str.isdigit, names)) else np.argsort([name.casefold() for name in names])
        )
        official = corruptions.official(Path(options.corruptions_dir), options.max_corruption_samples)
        cases: Any = ((name, severity, pictures, order[labels]) for name, severity, pictures, labels in official)
        strengths = "The images are from the official CIFAR-C files."
    else:
        assert rows is not None
        chosen = sample_of(rows, options.max_corruption_samples or _DEFAULT_IMAGES)
        cases = corruptions.generated(rows.opened(chosen.tolist()), rows.labels[chosen])
        strengths = (
            "The strengths are those of ImageNet-C, by imagecorruptions. "
            "On small images they are harsher than CIFAR-10-C's."
        )
    found: dict[str, dict[str, dict[str, list[float]]]] = {model: {} for model in predictors}
    with seeded(0):
        for name, _, pictures, labels in tqdm(
            cases, "Corruptions", len(corruptions.CORRUPTIONS) * len(corruptions.SEVERITIES), disable=quiet
        ):
            for model, predict in predictors.items():
                meter = CalibrationMeter()
                for start in range(0, len(labels), _IMAGES_AT_ONCE):
                    meter.update(
                        predict(pictures[start : start + _IMAGES_AT_ONCE]), labels[start : start + _IMAGES_AT_ONCE]
                    )
                for measure in _MEASURES:
                    found[model].setdefault(name, {}).setdefault(measure, []).append(meter.compute()[measure])
    return {
        "strengths": strengths,
        "images": len(labels),
        "families_seen_in_training": seen,
        "models": {model: _averaged(each) for model, each in found.items()},
    }


def _averaged(by_corruption: dict[str, dict[str, list[float]]]) -> Json:
    def mean(names: Any) -> dict[str, float]:
        return {measure: float(np.mean([by_corruption[name][measure] for name in names])) for measure in _MEASURES}

    families = {
        family: [name for name in names if name in by_corruption] for family, names in corruptions.FAMILIES.items()
    }
    return {
        "mean": mean(by_corruption),
        "by_family": {family: mean(names) for family, names in families.items() if names},
        "by_corruption": by_corruption,
    }


def add_corruptions(
    recipe: Recipe,
    predictors: Mapping[str, LogitsOfImages],
    rows: ProcessedImages,
    options: ImageOptions,
) -> None:
    """Measure under corruptions, and add the figures, the sections and robustness.json to the run."""
    if not (options.corruptions or options.corruptions_dir):
        return
    model = recipe.trainer.model
    names, seen = list(model.config.id2label.values()), families_trained_on(vars(recipe.args))
    quiet = recipe.args.disable_tqdm or recipe.args.process_index > 0
    measure = partial(measure_under_corruptions, predictors, rows, names, options, seen, quiet)
    found = measure() if is_sharded(model) else ranks.from_main(measure)  # A sharded pass needs every rank.
    for owner, figures in found["models"].items():
        prefix = "teacher_corruption" if owner == "teacher" else "corruption"
        recipe.figures |= {f"{prefix}_{name}": value for name, value in figures["mean"].items()}
    recipe.sections += robustness_sections(found)
    recipe.write("description", "robustness.json", json_text(found))
    if recipe.args.process_index == 0:
        print(f"\n{text_table(robustness_table(found, by_corruption=False))}\n{found['strengths']}")


def add_robustness(recipe: Recipe, options: ImageOptions) -> None:
    """After `train`: add the margin, the sensitivity and any corruptions to the run, if each image has one class.

    Example:
        add_robustness(recipe, options)
    """
    split, model, processor = recipe.draft.reported_split, recipe.trainer.model, recipe.trainer.processing_class
    if not split or recipe.draft.task.outputs.several_labels:
        return
    images = recipe.draft.splits[split].rows
    batches = image_batches(images, options.max_diagnostic_samples, recipe.args)
    figures = margin_and_sensitivity(as_classifier(model), batches, PixelFormat.of(processor))
    recipe.figures |= {f"{PREFIXES[split]}_{name}": value for name, value in figures.items()}
    recipe.sections.append(sensitivity_section(figures))
    add_corruptions(recipe, {"model": predictor(model, processor)}, images, options)


def robustness_table(found: Settings, by_corruption: bool = True) -> Table:
    models = found["models"]
    first = next(iter(models.values()))
    titles = [
        (f"{model} " if len(models) > 1 else "") + metric_title(name) for model in models for name in first["mean"]
    ]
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


def robustness_sections(found: Settings) -> list[Section]:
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
        each.set_yticks(range(len(cells)), [name.replace("_", " ") + (" *" if name in seen else "") for name in cells])
        each.set_xticks(range(5), ["1", "2", "3", "4", "5"])
        each.set(xlabel="severity", title=(f"{model} " if len(found["models"]) > 1 else "") + metric_title(name))
        each.grid(False)
    remark = (
        " MaCS trained on the families marked *, so they are no independent test."
        if found["families_seen_in_training"]
        else ""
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


def linearity_section(figures: Mapping[str, float], curves: Settings) -> Section:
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
