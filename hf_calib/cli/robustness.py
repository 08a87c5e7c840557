"""`hf-calib robustness`."""

import json
from argparse import Namespace
from pathlib import Path

import torch

from hf_calib.calibration.record import Record
from hf_calib.cli.printing import show
from hf_calib.errors import InputError
from hf_calib.io.atomic import write_text
from hf_calib.io.outputs import check_page
from hf_calib.reporting.page import render
from hf_calib.reporting.tables import text_table
from hf_calib.tasks.classes.data import encoded_labels
from hf_calib.tasks.images.data import ProcessedImages
from hf_calib.tasks.images.model import load_image_classifier
from hf_calib.tasks.images.options import ImageOptions
from hf_calib.tasks.images.sections import robustness_sections, robustness_table
from hf_calib.tasks.images.splits import read_image_splits
from hf_calib.tools.robustness import families_seen, predictor, under_corruptions

_OPTIONS = ("test_file", "label_column", "image_column", "corruptions_dir", "max_corruption_samples")


def robustness(flags: Namespace) -> None:
    if bool(flags.test_file) == bool(flags.corruptions_dir):
        raise InputError("Give either --test_file, with the images to corrupt, or --corruptions_dir.")
    check_page(flags.html, [flags.test_file])
    record = Record.find(flags.model) or Record()
    options = ImageOptions(corruptions=True, **{name: getattr(flags, name) for name in _OPTIONS})
    splits, names = read_image_splits(options) if flags.test_file else ({}, [])
    model, processor, names = load_image_classifier(flags.model, names, options, trains=False)
    rows = None
    if splits:
        rows = ProcessedImages(splits["test"], encoded_labels(splits, names)["test"], processor, training=False)
    model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    predictors = {"model": predictor(model, processor)}
    result = under_corruptions(predictors, rows, names, options, families_seen(record.objective), quiet=flags.json)
    if flags.html:
        mean = result["models"]["model"]["mean"]
        finding = f"Under corruption the accuracy is on average {mean['accuracy']:.1%}, and the ECE {mean['ece']:.3f}."
        write_text(
            flags.html,
            render(f"Robustness of {Path(flags.model).absolute().name}", [finding], robustness_sections(result)),
        )
    show(
        json.dumps(result, indent=2) if flags.json else f"{text_table(robustness_table(result))}\n{result['strengths']}"
    )
