"""The commands and their flags. Nothing heavy is imported here, so that `--help` answers at once."""

import argparse
import sys
from pathlib import Path

from hf_calib.calibration.request import Request, ThresholdRequest
from hf_calib.errors import FlagError
from hf_calib.io.flags import FileFormat, Parser, PredictionFormat, suggestion

RECIPES = {
    "translate": "train a translation model",
    "language-model": "train a language model, on text or on chats",
    "summarize": "train a model to summarise",
    "transcribe": "train Whisper to write down speech",
    "multiple-choice": "measure a language model on questions with choices",
    "classify-images": "train an image classifier",
    "vit": "fine-tune a vision Transformer with the analytic temperature",
    "classify-text": "train a text classifier",
    "tag-tokens": "train a model to tag words, as for named entities",
    "distill": "distil an image classifier under mixup",
    "study": "run arms and seeds of a recipe, and compare them",
}
_PURPOSE = "Train models whose probabilities can be trusted, show whether they can, and ship them that way."
_PREDICTIONS = "a run's folder; an .npz with labels and logits or probs; or a CSV, TSV, JSON Lines or Parquet table"
_INPUT_FLAGS = [
    f"--{role}_column" for role in ("text", "source", "prompt", "image", "audio", "messages", "question", "tokens")
]
_RUN = "a run's folder, or its repository on the Hub"


def _add_measuring(parser: Parser) -> None:
    parser.add_argument(
        "--html", type=Path, nargs="?", const=Path("report.html"), metavar="PAGE", help="also write a page"
    )
    parser.add_switch("--json", "print JSON in place of tables")
    parser.add_argument("--bins", type=int, default=15, help="bins of the calibration errors (default: 15)")
    parser.add_argument("--seed", type=int, default=0, help="seed of the bootstrap (default: 0)")
    parser.add_argument("--validation_labels", metavar="FILE", help="for validation data in an .npy file: its labels")
    parser.add_fields("reading a file", PredictionFormat)


def _add_suspects(parser: Parser) -> None:
    parser.add_argument("--suspects", type=Path, metavar="FILE", help="write the rows whose labels may be wrong")
    parser.add_switch("--overwrite", "replace that file if it exists")


def _add_report(report: Parser) -> None:
    report.add_argument("predictions", type=Path, metavar="FILE_OR_RUN", help=_PREDICTIONS)
    report.add_argument("--validation", type=Path, metavar="FILE", help="fit a repair and any thresholds on these")
    report.add_argument(
        "--by", metavar="COLUMN", help="show the figures for each value of a column, or of class or length"
    )
    report.add_argument(
        "--require",
        action="append",
        default=[],
        metavar="RULE",
        help='exit with status 3 unless, say, "ece<=0.02"; may be repeated',
    )
    report.add_argument("--threshold", type=float, help="two classes: use this threshold, in place of choosing one")
    report.add_argument("--desmooth", type=float, metavar="EPSILON", help="also show this uniform smoothing undone")
    report.add_switch("--store", "store a threshold or a repair in the run's record in any case")
    report.add_switch("--no_store", "do not store --repair or a guarantee in the run's record")
    report.add_switch("--verbose", "print every finding and figure, as the page has them")
    _add_suspects(report)
    _add_measuring(report)
    report.add_fields("repairs and decisions", ThresholdRequest)


def _add_compare(compare: Parser) -> None:
    compare.add_argument("a", type=Path, metavar="A", help=f"the model to beat: {_PREDICTIONS}")
    compare.add_argument("b", type=Path, metavar="B", help="the new model's predictions on the same examples")
    compare.add_argument(
        "--fail_if_worse",
        action="append",
        default=[],
        metavar="METRIC",
        help="exit with status 3 if B is clearly worse than A in this; may be repeated",
    )
    compare.add_switch("--repaired", "compare each side under its own repair")
    compare.add_argument(
        "--validation", type=Path, nargs=2, metavar=("A", "B"), help="for files: fit each side's repair on these"
    )
    _add_measuring(compare)


def _add_device(parser: Parser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1; by default any accelerator")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="by default as it was saved")


def _add_calibrate(calibrate: Parser) -> None:
    calibrate.add_argument("model", metavar="MODEL", help="a model on the Hub, a run or an export")
    calibrate.add_argument("--validation_file", metavar="FILE", help="labelled rows that it was not trained on")
    calibrate.add_argument("--test_file", metavar="FILE", help="more such rows, to report on")
    calibrate.add_argument("--output_dir", default="runs/calibrate", metavar="FOLDER", help="(default: runs/calibrate)")
    recipes = [name for name in RECIPES if name not in ("distill", "study", "vit")]
    calibrate.add_argument("--task", choices=recipes, metavar="RECIPE", help="by default from its config or record")
    calibrate.epilog = (
        "It also takes the flags of that task's recipe, such as --max_error, --grader and --text_column. With --labels "
        'A B C and --prompt "Ticket: {text}\\nTeam:", a language model becomes a classifier.'
    )
    calibrate.passes_on_the_rest = True


def _add_check(check: Parser) -> None:
    check.add_argument("run", metavar="MODEL", help=_RUN)
    check.add_argument("file", type=Path, metavar="FILE", help="new rows, as for predict, with or without labels")
    check.add_argument(*_INPUT_FLAGS, dest="input_columns", nargs="+", metavar="NAME", help="by default as in training")
    check.add_argument("--label_column", "--target_column", metavar="NAME", help="the column of right answers, or none")
    check.add_argument(
        "--answer_format",
        choices=["key", "letter", "from_0", "from_1", "text"],
        help="for multiple choice, as in the recipe",
    )
    check.add_argument("--correct_column", metavar="NAME", help="or that of verdicts on its answers: 1 or 0")
    check.add_argument("--grader", help="for generated text: another than the model was calibrated with")
    check.add_argument("--min_quality", type=float, help="the least score of that grader that is right")
    check.add_argument(
        "--to_label", type=Path, metavar="FILE", help="write a random sample of the rows, to be labelled"
    )
    check.add_argument("--batch_size", type=int, help="rows at a time; by default as many as suit their lengths")
    check.add_switch("--json", "print JSON")
    check.add_fields("reading the file", FileFormat)


def _add_export(export: Parser) -> None:
    export.add_argument("run", metavar="RUN", help=_RUN)
    export.add_argument("destination", type=Path, metavar="DEST", help="a new or empty folder")
    export.add_argument("--repair", help="fold this one, in place of the run's own")
    export.add_switch("--overwrite", "replace an earlier export in DEST")
    export.add_switch("--push_to_hub", "also publish it")
    export.add_argument("--hub_model_id", metavar="NAME", help="the repository; by default DEST's name")
    export.add_switch("--hub_private_repo", "make a new repository private")
    _add_device(export)


def _add_predict(predict: Parser) -> None:
    predict.add_argument("run", metavar="RUN", help=_RUN)
    predict.add_argument(
        "file", type=Path, metavar="FILE", help="a table, a text file with a row on each line, or a folder of files"
    )
    predict.add_argument(
        "--output",
        type=Path,
        required=True,
        metavar="FILE",
        help="ends in .csv, .tsv, .jsonl, .parquet or .xlsx; for XLIFF also .xlf, and for PO .po",
    )
    predict.add_switch("--overwrite", "replace --output if it exists")
    predict.add_argument(
        *_INPUT_FLAGS,
        dest="input_columns",
        nargs="+",
        metavar="NAME",
        help="the column to run on, or several to join; by default as in training",
    )
    predict.add_argument(
        "--text_pair_column", metavar="NAME", help="the second text of a pair; by default as in training"
    )
    predict.add_argument("--output_prefix", default="", metavar="TEXT", help="put this before the new columns' names")
    predict.add_switch("--adapt_priors", "re-estimate how common each class is from this file")
    predict.add_argument("--source_prefix", metavar="TEXT", help="put this before each text; by default as in training")
    for side in ("source", "target"):
        predict.add_argument(
            f"--{side}_lang", metavar="CODE", help="for a translator of several directions, if the rows do not say"
        )
    predict.add_argument("--max_new_tokens", type=int, help="the most tokens to generate for a row")
    predict.add_argument("--batch_size", type=int, help="rows at a time; by default as many as suit their lengths")
    predict.add_switch("--no_tighten", "accept by the promise's threshold even on a file that has drifted")
    _add_device(predict)
    predict.add_switch("--disable_tqdm", "show no progress bar")
    predict.add_fields("reading the file", FileFormat)
    predict.add_fields("decisions, in place of those that the run has stored", Request)


def _add_audit(audit: Parser) -> None:
    audit.add_argument(
        "splits",
        type=Path,
        nargs="*",
        metavar="FILE",
        help="the splits, training first; their folder; or a folder of images",
    )
    for split in ("train", "validation", "test"):
        audit.add_argument(f"--{split}_file", type=Path)
    audit.add_argument("--dataset_name", help="a dataset on the Hub, in place of files")
    audit.add_argument("--dataset_config_name")
    audit.add_argument("--label_column", help="by default label, category, class, target or y")
    audit.add_argument("--source_lang", default="en", help="for line-aligned files (default: en)")
    audit.add_argument("--target_lang", default="de", help="for line-aligned files (default: de)")
    audit.add_switch("--json", "print JSON in place of tables")
    audit.add_argument(
        "--text_column",
        "--image_column",
        dest="input_columns",
        nargs="+",
        metavar="NAME",
        help="what a label is judged by",
    )
    audit.add_argument("--text_pair_column", metavar="NAME", help="the second text of a pair")
    audit.add_argument("--group_column", metavar="NAME", help="rows that agree in this column belong in one split")
    audit.add_argument("--run", type=Path, metavar="RUN", help="take those three from this run")
    audit.add_argument("--model_name_or_path", help="judge images by this model's features, not by their pixels")
    audit.add_switch("--no_suspects", "do not look for wrong labels")
    _add_suspects(audit)
    audit.add_argument("--html", type=Path, metavar="PAGE", help="also write a page, with the images")
    audit.add_fields("reading a file", FileFormat)


def _add_robustness(robustness: Parser) -> None:
    robustness.add_argument("model", help="a saved classifier's folder or repository")
    robustness.add_argument("--test_file", help="the images to corrupt: a folder of classes, or a Parquet file")
    robustness.add_argument("--label_column")
    robustness.add_argument("--image_column")
    robustness.add_argument("--corruptions_dir", help="or an unpacked CIFAR-10-C or CIFAR-100-C")
    robustness.add_argument("--max_corruption_samples", type=int, help="images for each corruption and severity")
    robustness.add_argument("--html", type=Path, metavar="PAGE", help="also write a page with the heat map")
    robustness.add_switch("--json", "print JSON in place of tables")


# Each command is the function of its name, in this module beside this one, or else in that of its name.
MODULES = dict.fromkeys(("calibrate", "export", "predict", "check", "robustness"), "models")
MODULES |= dict.fromkeys(("report", "compare"), "reports")
_COMMANDS = {
    "calibrate": (_add_calibrate, "give a model that you have a chance of being right, and a promise"),
    "report": (_add_report, "say whether a model's probabilities can be trusted, and what to do about it"),
    "export": (_add_export, "write weights that are calibrated as they are"),
    "predict": (_add_predict, "run a model on new data, with its chance of being right"),
    "check": (_add_check, "say whether the promise still holds on new rows"),
    "compare": (_add_compare, "say whether one model is really better than another"),
    "audit": (_add_audit, "check a dataset for leakage and for wrong labels"),
    "robustness": (_add_robustness, "measure an image classifier under the common corruptions"),
}


def parsed(words: list[str]) -> argparse.Namespace:
    descriptions = RECIPES | {name: description for name, (_, description) in _COMMANDS.items()}
    if words[0] in ("-h", "--help"):
        listed = "\n".join(f"  {name:<17}{description}" for name, description in descriptions.items())
        print(
            f"usage: hf-calib COMMAND ...\n\n{_PURPOSE}\n\n{listed}\n\nhf-calib COMMAND --help lists a command's flags."
        )
        sys.exit(0)
    if words[0] not in _COMMANDS:
        raise FlagError(f"There is no command {words[0]!r}. {suggestion(words[0], descriptions)}")
    add_flags, description = _COMMANDS[words[0]]
    add_flags(parser := Parser(prog=f"hf-calib {words[0]}", description=description))
    return parser.parse(words[1:])
