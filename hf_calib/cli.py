"""The `hf-calib` command. It imports only the part that was asked for, so that `--help` answers at once."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from hf_calib.errors import messages_only

_RECIPES = {
    "translate": "train a translation model",
    "language-model": "train a causal or masked language model",
    "classify-images": "train an image classifier",
    "classify-text": "train a text classifier",
    "distill": "distil an image classifier under mixup",
    "study": "run arms and seeds of a recipe, and compare them",
}
_PREDICTIONS = "a run's folder; an .npz with labels and logits or probs; or a CSV, TSV or Parquet table"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "hf-calib",
        description="Train models whose probabilities can be trusted, and show whether they can.",
        epilog="hf-calib COMMAND --help lists a command's flags.",
    )
    commands = parser.add_subparsers(metavar="COMMAND", dest="command", required=True)
    for name, description in _RECIPES.items():
        commands.add_parser(name, help=description)

    report = commands.add_parser("report", help="say whether a model's probabilities can be trusted")
    report.add_argument("predictions", type=Path, metavar="FILE_OR_RUN", help=_PREDICTIONS)
    report.add_argument("--validation", type=Path, metavar="FILE", help="fit a temperature and a threshold on these")
    report.add_argument("--min_recall", type=float, help="choose the threshold for this recall, not the best F1")
    report.add_argument("--min_precision", type=float, help="or for this precision")
    report.add_argument("--costs", type=float, nargs=2, metavar=("FP", "FN"), help="or by the costs of the two errors")
    report.add_argument("--threshold", type=float, help="or use this one")
    report.add_argument("--desmooth", type=float, metavar="EPSILON", help="also show this uniform smoothing undone")

    compare = commands.add_parser("compare", help="say whether one model is really better than another")
    compare.add_argument("a", type=Path, metavar="A", help=_PREDICTIONS)
    compare.add_argument("b", type=Path, metavar="B", help="predictions on the same examples")
    for each in (report, compare):
        each.add_argument(
            "--html", type=Path, nargs="?", const=Path("report.html"), metavar="PAGE", help="also write a page"
        )
        each.add_argument("--bins", type=int, default=15, help="bins of the calibration errors (default: 15)")
        each.add_argument("--seed", type=int, default=0, help="seed of the bootstrap (default: 0)")
        each.add_argument("--positive_label", help="the label that a single column of probabilities refers to")

    audit = commands.add_parser("audit", help="check a dataset for leakage")
    audit.add_argument(
        "splits", type=Path, nargs="*", metavar="FILE", help="the splits, training first; or their folder"
    )
    for split in ("train", "validation", "test"):
        audit.add_argument(f"--{split}_file", type=Path)
    audit.add_argument("--dataset_name", help="a dataset on the Hub, in place of files")
    audit.add_argument("--dataset_config_name")
    audit.add_argument("--label_column", help="by default label, category, class, target or y")
    audit.add_argument("--source_lang", default="en", help="for line-aligned files (default: en)")
    audit.add_argument("--target_lang", default="de", help="for line-aligned files (default: de)")

    robustness = commands.add_parser("robustness", help="measure an image classifier under the common corruptions")
    robustness.add_argument("model", help="a saved classifier's folder or repository")
    robustness.add_argument("--test_file", help="the images to corrupt: a folder of classes, or a Parquet file")
    robustness.add_argument("--label_column")
    robustness.add_argument("--corruptions_dir", help="or an unpacked CIFAR-10-C or CIFAR-100-C")
    robustness.add_argument("--max_corruption_samples", type=int, help="images for each corruption and severity")
    robustness.add_argument("--html", type=Path, metavar="PAGE", help="also write a page with the heat map")
    for each in (report, compare, audit, robustness):
        each.add_argument("--json", action="store_true", help="print JSON in place of tables")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if words[0].replace("_", "-") in _RECIPES:
        import_module(f"hf_calib.recipes.{words[0].replace('-', '_')}").main(words[1:])
        return
    flags = _parser().parse_args(words)
    module = import_module(
        f"hf_calib.workflow.{'commands' if flags.command in ('report', 'compare') else flags.command}"
    )
    with messages_only():
        getattr(module, flags.command)(flags)


if __name__ == "__main__":
    main()
