"""A recipe's settings, from flags and a YAML file. The short help answers before Transformers is imported."""

from __future__ import annotations

import argparse
import inspect
import json
import sys
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import MISSING, Field, fields, replace
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from hf_calib.errors import InputError
from hf_calib.io.flags import Parser, suggestion
from hf_calib.io.folder import whole_checkpoints
from hf_calib.tasks.options import (
    ClassifierOptions,
    Conventions,
    ImageOptions,
    RecipeOptions,
    ScratchOptions,
    TokenOptions,
)
from hf_calib.types import Json, Settings

if TYPE_CHECKING:
    from hf_calib.calibration.record import Record
    from hf_calib.trainer.arguments import CalibArguments

_UNSET = object()
_METRICS = ("loss", "accuracy", "confidence", "nll", "perplexity", "ece", "brier", "entropy")
_NEEDED_TO_STOP_EARLY = ("do_eval", "eval_strategy", "save_strategy", "load_best_model_at_end")
# A recipe's default for these holds only while the user gives none of them.
_SMOOTHING_FLAGS = {"label_smoothing_factor", "smoothing_schedule", "smoothing_start", "smoothing_ramp_steps"}
_SHARED = (RecipeOptions, TokenOptions, ScratchOptions, ClassifierOptions, ImageOptions)
Options = TypeVar("Options", bound=RecipeOptions)
_WIDTH, _INDENT = 118, 30
_DATA = ("model_name_or_path", "train_file", "validation_file", "test_file", "dataset_name", "output_dir")
_TRAINING = ("num_train_epochs", "learning_rate", "label_smoothing_factor", "early_stopping_patience")
_AFTERWARDS = ("repair", "fold_calibration", "max_error")
# Transformers' own texts are longer than a line.
_STOCK_HELP = {
    "output_dir": "The folder for the model, its predictions and its report.",
    "num_train_epochs": "How often to go through the training data.",
    "learning_rate": "The highest learning rate.",
    "head_temperature": "Train on the logits divided by T, behind BatchNorm. T comes from a formula: no_csg, auto "
    "(with CSG) or sqrt. Or give a number, or none.",
    "label_smoothing_factor": "A fixed ε: the share of each label that is spread over the other answers.",
}


def parse(
    kind: type[Options], argv: Sequence[str] | None, defaults: Callable[[Options], Json]
) -> tuple[Options, CalibArguments]:
    """The recipe's options, and the training arguments. Flags win over a YAML file, which wins over `defaults`.

    Among the defaults, those under `when_steered` apply where the user leaves ε to the validation data.

    Example:
        options, args = parse(Options, ["--train_file", "train.csv"], lambda options: {"output_dir": "runs/mine"})
    """
    words = list(sys.argv[1:] if argv is None else argv)
    if {"-h", "--help"} & {*words}:
        print(short_help(kind, _common_defaults({}, defaults(kind(test_file="data")))), end="")
        sys.exit(0)
    return configured(kind, parsed_flags(kind, words), defaults)


def configured(
    kind: type[Options], given: Settings, defaults: Callable[[Options], Json]
) -> tuple[Options, CalibArguments]:
    """A recipe's options and training arguments from values, by the names of their flags."""
    from hf_calib.trainer.arguments import RecipeArguments

    own, stock = ({setting.name for setting in fields(each)} for each in (kind, RecipeArguments))
    if unknown := sorted(given.keys() - own - stock):
        raise InputError(f"There is no setting {unknown[0]!r}. {suggestion(unknown[0], own | stock)}")
    options = kind(**{name: value for name, value in given.items() if name in own})
    options.given = frozenset(given)
    args = _arguments(options, {name: value for name, value in given.items() if name not in own}, defaults)
    options.check_against(args)
    idle = options.idle_flags(args) if options.conventions == Conventions() else {}
    if flag := next((flag for flag in idle if flag in given), None):
        raise InputError(f"--{flag} would do nothing {idle[flag]}. Leave it out.")
    _check_stages(options, args)
    return options, args


def parsed_flags(kind: type, words: list[str]) -> Json:
    """The values of the flags that are among the words, or in a YAML file that those name."""
    from hf_calib.trainer.arguments import stock_parser

    usage = "%(prog)s [FILE.yaml] [--flag VALUE ...]"
    parser = Parser(usage=usage, description=kind.__doc__, add_help=False, parents=[stock_parser()])
    parser.add_fields("this recipe", kind)
    parser.add_argument("--config", help="A YAML file of flags. It may also be the first argument.")
    parser.add_argument("--help_all", action="help", help="Show this list.")

    def parsed(flags: list[str]) -> Json:
        unset = argparse.Namespace(**dict.fromkeys(vars(parser.parse([])), _UNSET))
        return {name: value for name, value in vars(parser.parse(flags, unset)).items() if value is not _UNSET}

    given = parsed(["--config", *words] if words and not words[0].startswith("-") else words)
    return parsed(_yaml_as_flags(Path(given.pop("config")))) | given if "config" in given else given


def _arguments(options: Options, given: Json, defaults: Callable[[Options], Json]) -> CalibArguments:
    from hf_calib.trainer.arguments import RecipeArguments, UsualSize
    from hf_calib.trainer.devices import device_defaults

    settings = _for_choosing_checkpoints(options, given) | given
    resumed = _record_to_resume(defaults(options) | settings)
    # A checkpoint on the Hub would be of other weights than the folded ones that follow it there.
    usual = defaults(options) | ({"hub_strategy": "end"} if options.fold_calibration else {})
    usual.setdefault("per_device_eval_batch_size", options.eval_batch_size)
    if hasattr(options, "num_beams"):
        usual.setdefault("generation_num_beams", options.num_beams)
    if resumed is not None:
        usual = _as_it_began(resumed, options, usual)
    if not usual.get("do_train", True):
        settings = {"do_train": False} | settings
    # A run that began unsteered goes on so.
    was_unsteered = resumed is not None and resumed.objective.get("smoothing_schedule") == "constant"
    if was_unsteered and settings.get("smoothing_schedule") != "auto":
        usual.pop("when_steered", None)
    try:
        of_device = device_defaults(settings, resumed.task.get("settings", {}) if resumed else None)
        usual = _common_defaults(settings, usual) | of_device
        usual["per_device_eval_batch_size"] = UsualSize(usual["per_device_eval_batch_size"])
        return RecipeArguments(**usual | settings)
    except ValueError as error:
        raise InputError(str(error)) from None


def _as_it_began(resumed: Record, options: RecipeOptions, defaults: Json) -> Json:
    """A run goes on under the defaults of the release that began it. This sets its options, and returns the rest."""
    if "began_before_version_5" in resumed.age:
        options.conventions = Conventions(
            keeps_near_duplicates_together=False,
            mends_targets=False,
            scales_with_the_data=False,
            sees_whole_images=False,
        )
    if "began_before_version_4" in resumed.age:
        options.conventions = replace(
            options.conventions,
            holds_out_distinct_inputs=False,
            reserves_half_for_promises=True,
            suits_small_data=False,
            probes_every_head=False,
        )
    if "is_older_run" not in resumed.age:
        return defaults
    options.conventions = replace(options.conventions, new_head_has_own_rate=False, learns_forced_tokens=True)
    earlier: Json = {"linear_probe": False, "freeze_batch_norm": False, "crop": True, "flip": options.has_data}
    earlier |= {} if options.model_name_or_path else {"architecture": "vit"}
    for name, value in earlier.items():
        if hasattr(options, name) and name not in options.given:
            setattr(options, name, value)
    defaults = defaults | {"head_temperature": resumed.objective.get("head_temperature")}
    if isinstance(options, ImageOptions) and options.model_name_or_path:
        defaults["num_train_epochs"] = max(3, defaults["num_train_epochs"])
    if "when_steered" in defaults and resumed.objective.get("smoothing_schedule") == "auto":
        start = resumed.objective["label_smoothing_factor"]
        defaults["when_steered"] = defaults["when_steered"] | {"label_smoothing_factor": start}
    return defaults


def _check_stages(options: RecipeOptions, args: CalibArguments) -> None:
    fits = options.wants_guarantee or options.out_of_scope_file or options.repair not in ("auto", "none")
    if (fits or (options.fold_calibration and args.do_train)) and not options.has_validation(args):
        raise InputError("A repair or a guarantee is fitted on validation data. Give some, and leave --do_eval on.")
    if not args.do_train and (args.resume_from_checkpoint or "false").lower() != "false":
        raise InputError(
            "--resume_from_checkpoint is for training. To measure a run or a checkpoint, give it as "
            "--model_name_or_path."
        )
    known = (*_METRICS, *options.extra_metrics)
    if (args.metric_for_best_model or "loss").removeprefix("eval_") not in known:
        raise InputError(f"--metric_for_best_model is {args.metric_for_best_model!r}. Choose from {', '.join(known)}.")


def _for_choosing_checkpoints(options: RecipeOptions, given: Json) -> Json:
    """What early stopping and averaging imply."""
    implied: Json = {}
    patience, count = options.early_stopping_patience, given.get("average_checkpoints")
    if (patience or count) and not given.get("do_train", True):
        raise InputError("--early_stopping_patience and --average_checkpoints are for training. Leave them out.")
    if patience:
        is_off = [given.get(flag) in (False, "no") for flag in _NEEDED_TO_STOP_EARLY]
        if any(is_off):
            flag = _NEEDED_TO_STOP_EARLY[is_off.index(True)]
            raise InputError(f"--early_stopping_patience keeps the best checkpoint, so --{flag} cannot be off.")
        # Not the loss, which moves with ε.
        implied |= {"load_best_model_at_end": True, "metric_for_best_model": "nll"}
    if count:
        keeps_all = given.get("load_best_model_at_end") and not patience
        implied["save_total_limit"] = None if keeps_all else max(2, count + (patience or 0))
    return implied


def _record_to_resume(settings: Json) -> Record | None:
    from hf_calib.calibration.record import Record

    request = str(settings.get("resume_from_checkpoint") or "false")
    if request.lower() == "false":
        return None
    is_latest = request.lower() in ("true", "last")
    checkpoints = whole_checkpoints(settings.get("output_dir", "")) if is_latest else [Path(request)]
    return Record.find(checkpoints[-1]) if checkpoints else None


def _yaml_as_flags(path: Path) -> list[str]:
    from hf_calib.io.opening import read_yaml

    settings = read_yaml(path)
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold lines of the form `flag: value`.")
    return as_flags(settings)


def as_flags(settings: Json) -> list[str]:
    words = []
    for name, value in settings.items():
        if isinstance(value, list):
            words += [f"--{name}", *map(str, value)]
        elif value not in ("null", "~"):
            words.append(f"--{name}={json.dumps(value) if isinstance(value, dict) else value}")
    return words


def _common_defaults(given: Json, recipe: Json) -> Json:
    defaults: Json = {
        "logging_steps": 0.1,
        "warmup_steps": 0.05,
        "save_total_limit": 2,
    }
    recipe = dict(recipe)
    steered = recipe.pop("when_steered", {})
    chooses_smoothing = given.keys() & _SMOOTHING_FLAGS
    if given.get("smoothing_schedule") == "auto" or (not chooses_smoothing and given.get("do_eval", True)):
        recipe |= steered if given.get("do_train", True) else {}
    defaults |= recipe if given.get("do_train", True) else recipe | {"label_smoothing_factor": 0.0}
    smoothing = defaults | given
    if not (
        smoothing.get("label_smoothing_factor")
        or smoothing.get("smoothing_start")
        or smoothing.get("smoothing_schedule") == "auto"
    ):
        defaults.pop("smoothing_prior", None)
    if "metric_for_best_model" in given:
        from hf_calib.metrics.texts import TEXT_METRICS

        defaults["predict_with_generate"] = given["metric_for_best_model"].endswith(TEXT_METRICS)
    if "per_device_train_batch_size" in given or given.get("auto_find_batch_size"):
        defaults.pop("max_tokens_per_batch", None)
    return defaults | _strategies(given)


def _strategies(given: Json) -> Json:
    defaults: Json = {}
    # A flag for steps implies its strategy, and keeping the best model needs saving and evaluating to coincide.
    evaluates = given.get("do_eval", True) and given.get("do_train", True)
    strategies = {"eval": "epoch" if evaluates else "no", "save": "epoch"}
    for own, other in (("eval", "save"), ("save", "eval")):
        follows = given.get("load_best_model_at_end") and f"{own}_steps" not in given
        if follows and f"{other}_steps" in given:
            defaults[f"{own}_steps"] = given[f"{other}_steps"]
        by_steps = f"{own}_steps" in given | defaults
        defaults[f"{own}_strategy"] = "steps" if by_steps else strategies[own]
    return defaults


def short_help(kind: type[RecipeOptions], defaults: Settings) -> str:
    """`kind` is the recipe's options, and `defaults` has the training arguments' for a run on one's own data."""
    known = {setting.name: setting for setting in fields(kind)}
    of_task = takewhile(lambda base: base not in _SHARED, kind.__mro__)
    declared = [name for base in reversed([*of_task]) for name in inspect.get_annotations(base)]
    own = [name for name in (*declared, *kind.main_flags) if name in known | _STOCK_HELP]
    shown = dict(defaults) | kind.defaults_in_words
    if shown.get("smoothing_schedule") == "auto":
        shown["label_smoothing_factor"] = "steered"
    groups = {"this recipe": own, "model and data": _DATA, "training": _TRAINING, "after training": _AFTERWARDS}
    if not shown.get("do_train", True):
        data = [name for name in _DATA if name != "train_file"]
        groups = {"this recipe": own, "model and data": data, "decisions": ("repair", "max_error", "coverage")}
    lines = [textwrap.fill(" ".join((kind.__doc__ or "").split()), _WIDTH)]
    if kind.example:
        lines += ["", "example:", f"  hf-calib {kind.example}"]
    for title, names in groups.items():
        entries = [_entry(name, known.get(name), shown) for name in names if name not in kind.unfit_flags]
        lines += ["", f"{title}:", *entries]
    closing = "--help_all lists every flag, those of the stock trainer included. A YAML file of flags may come first."
    return "\n".join([*lines, "", closing]) + "\n"


def _entry(name: str, setting: Field | None, defaults: Settings) -> str:
    text = _STOCK_HELP[name] if setting is None else setting.metadata["help"]
    default = defaults.get(name, None if setting is None else setting.default)
    if setting is not None and "choices" in setting.metadata:
        text += f" One of {', '.join(setting.metadata['choices'])}."
    if default is not None and default is not False and default is not MISSING:
        text += f" [{default:g}]" if isinstance(default, float) else f" [{default}]"
    return textwrap.fill(text, _WIDTH, initial_indent=f"  --{name}".ljust(_INDENT), subsequent_indent=" " * _INDENT)
