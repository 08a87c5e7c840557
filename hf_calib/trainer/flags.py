"""A recipe's settings, from flags and a YAML file. `--help` answers before Transformers is imported."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from hf_calib.errors import InputError
from hf_calib.io.checkpoints import whole_checkpoints
from hf_calib.io.flags import Parser
from hf_calib.run.options import RecipeOptions
from hf_calib.trainer.help import short_help

if TYPE_CHECKING:
    from hf_calib.calibration.record import Record
    from hf_calib.trainer.arguments import CalibArguments

_UNSET = object()
_METRICS = ("loss", "accuracy", "confidence", "nll", "perplexity", "ece", "brier", "entropy")
_NEEDED_TO_STOP_EARLY = ("do_eval", "eval_strategy", "save_strategy", "load_best_model_at_end")
# A recipe's default for these holds only while the user gives none of them.
_SMOOTHING_FLAGS = {"label_smoothing_factor", "smoothing_schedule", "smoothing_start", "smoothing_ramp_steps"}
Options = TypeVar("Options", bound=RecipeOptions)


def parse(
    kind: type[Options], argv: Sequence[str] | None, defaults: Callable[[Options], dict[str, Any]]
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
    given, own = _given(kind, words), {setting.name for setting in fields(kind)}
    options = kind(**{name: value for name, value in given.items() if name in own})
    options.given = frozenset(given)
    args = _arguments(options, {name: value for name, value in given.items() if name not in own}, defaults)
    options.check_against(args)
    _check_stages(options, args)
    return options, args


def _given(kind: type, words: list[str]) -> dict[str, Any]:
    from hf_calib.trainer.arguments import stock_parser

    usage = "%(prog)s [FILE.yaml] [--flag VALUE ...]"
    parser = Parser(usage=usage, description=kind.__doc__, add_help=False, parents=[stock_parser()])
    parser.add_fields("this recipe", kind)
    parser.add_argument("--config", help="A YAML file of flags. It may also be the first argument.")
    parser.add_argument("--help_all", action="help", help="Show this list.")

    def parsed(flags: list[str]) -> dict[str, Any]:
        unset = argparse.Namespace(**dict.fromkeys(vars(parser.parse([])), _UNSET))
        return {name: value for name, value in vars(parser.parse(flags, unset)).items() if value is not _UNSET}

    given = parsed(["--config", *words] if words and not words[0].startswith("-") else words)
    return parsed(_yaml_as_flags(Path(given.pop("config")))) | given if "config" in given else given


def _arguments(
    options: Options, given: dict[str, Any], defaults: Callable[[Options], dict[str, Any]]
) -> CalibArguments:
    from hf_calib.trainer.arguments import RecipeArguments, UsualSize
    from hf_calib.trainer.devices import device_defaults

    settings = _for_choosing_checkpoints(options, given) | given
    resumed = _record_to_resume(defaults(options) | settings)
    options.resumes_older_run = resumed is not None and resumed.is_of_older_run
    options.resumes_run_before_version_4 = resumed is not None and resumed.began_before_version_4
    # A checkpoint on the Hub would be of other weights than the folded ones that follow it there.
    usual = defaults(options) | ({"hub_strategy": "end"} if options.fold_calibration else {})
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


def _check_stages(options: RecipeOptions, args: Any) -> None:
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


def _for_choosing_checkpoints(options: RecipeOptions, given: dict[str, Any]) -> dict[str, Any]:
    """What early stopping and averaging imply."""
    implied: dict[str, Any] = {}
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


def _record_to_resume(settings: dict[str, Any]) -> Record | None:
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


def as_flags(settings: dict[str, Any]) -> list[str]:
    words = []
    for name, value in settings.items():
        if isinstance(value, list):
            words += [f"--{name}", *map(str, value)]
        elif value not in ("null", "~"):
            words.append(f"--{name}={json.dumps(value) if isinstance(value, dict) else value}")
    return words


def _common_defaults(given: dict[str, Any], recipe: dict[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {
        "per_device_eval_batch_size": 32,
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


def _strategies(given: dict[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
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
