"""Measure classifiers under the common corruptions."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm

from hf_calib.data.models import is_sharded
from hf_calib.data.source import seeded
from hf_calib.errors import InputError
from hf_calib.io.atomic import json_text
from hf_calib.metrics.meter import CalibrationMeter
from hf_calib.reporting.tables import text_table
from hf_calib.run import ranks
from hf_calib.tasks.images.data import ProcessedImages, pixel_values
from hf_calib.tasks.images.model import as_classifier, image_batches, sample_of
from hf_calib.tasks.images.options import ImageOptions
from hf_calib.tasks.images.sections import robustness_sections, robustness_table, sensitivity_section
from hf_calib.trainer.run import Run
from hf_calib.trainer.trainer import CalibTrainer
from hf_calib.vision import corruptions
from hf_calib.vision.diagnostics import margin_and_sensitivity
from hf_calib.vision.pixels import PixelFormat

_MEASURES = ("accuracy", "nll", "ece")
_DEFAULT_IMAGES, _IMAGES_AT_ONCE = 200, 64

LogitsOfImages = Callable[[list[Image.Image]], Tensor]


def predictor(model: Any, processor: Any) -> LogitsOfImages:
    classify = as_classifier(model)
    return lambda pictures: classify(pixel_values(processor, pictures))


def families_seen(objective: Mapping[str, Any]) -> list[str]:
    perturbs = objective.get("macs") and objective["consistency_weight"]
    return [
        family
        for family, setting in (("noise", "macs_noise_std"), ("blur", "macs_blur_sigma"))
        if perturbs and objective[setting]
    ]


@torch.no_grad()
def under_corruptions(
    predictors: Mapping[str, LogitsOfImages],
    rows: ProcessedImages | None,
    names: list[str],
    options: ImageOptions,
    seen: list[str],
    quiet: bool,
) -> dict[str, Any]:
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


def _averaged(by_corruption: dict[str, dict[str, list[float]]]) -> dict[str, Any]:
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
    run: Run,
    trainer: CalibTrainer,
    predictors: Mapping[str, LogitsOfImages],
    rows: ProcessedImages,
    options: ImageOptions,
) -> None:
    """The last predictor is the run's own model."""
    if not (options.corruptions or options.corruptions_dir):
        return
    names, seen = list(trainer.model.config.id2label.values()), families_seen(vars(run.args))
    quiet = run.args.disable_tqdm or run.args.process_index > 0
    measure = partial(under_corruptions, predictors, rows, names, options, seen, quiet)
    found = measure() if is_sharded(trainer.model) else ranks.from_main(measure)  # A sharded pass needs every rank.
    for model, figures in found["models"].items():
        run.figures |= {
            f"{'teacher_' * (model == 'teacher')}corruption_{name}": value for name, value in figures["mean"].items()
        }
    run.sections += robustness_sections(found)
    run.write("description", "robustness.json", json_text(found))
    if run.args.process_index == 0:
        print(f"\n{text_table(robustness_table(found, by_corruption=False))}\n{found['strengths']}")


def add_robustness(run: Run, trainer: CalibTrainer, rows: Mapping[str, ProcessedImages], options: ImageOptions) -> None:
    """Add the margin, the sensitivity and any corruptions to the run, if each image has one class.

    Example:
        add_robustness(run, trainer, rows, options)
    """
    (split, prefix), model, processor = run.reported_split, trainer.model, trainer.processing_class
    if not split or rows[split].labels.ndim > 1:
        return
    batches = image_batches(rows[split], options.max_diagnostic_samples, run.args)
    figures = margin_and_sensitivity(as_classifier(model), batches, PixelFormat.of(processor))
    run.figures |= {f"{prefix}_{name}": value for name, value in figures.items()}
    run.sections.append(sensitivity_section(figures))
    add_corruptions(run, trainer, {"model": predictor(model, processor)}, rows[split], options)
