"""The flags that recipes share. Nothing here imports torch."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

from hf_calib.calibration.request import Request
from hf_calib.errors import InputError
from hf_calib.io.flags import option
from hf_calib.io.formats import FileFormat

_OF_THE_DATA = ("_column", "_columns", "label_separator", "tag_names", "answer_format", "max_target_length")


@dataclass
class RecipeOptions(Request, FileFormat):
    """The flags that all recipes share. A subclass adds its own, and its docstring opens the help.

    Example:
        @dataclass
        class Options(RecipeOptions):
            text_column: str = option("text", "The column of text.")
    """

    extra_metrics: ClassVar[tuple[str, ...]] = ()
    # For the short help: a command, inherited flags to show and to hide, and defaults that are no one number.
    example: ClassVar[str] = ""
    main_flags: ClassVar[tuple[str, ...]] = ()
    unfit_flags: ClassVar[tuple[str, ...]] = ()
    defaults_in_words: ClassVar[dict[str, str]] = {}
    # `parse` sets these two: the flags that the user gave, and whether the checkpoint to resume is of version 0.2 or
    # earlier. Such a run goes on with the model, the augmentation and the optimiser that it began with.
    given = frozenset[str]()
    resumes_older_run = False
    resumes_run_before_version_4 = False  # Likewise for 0.3, whose splits and new heads were others.

    model_name_or_path: str | None = option(None, "A model on the Hub, or a folder that holds one.")
    dtype: str = option("float32", "The type to load the weights in.", choices=["float32", "bfloat16", "auto"])
    dataset_name: str | None = option(None, "A dataset on the Hub, in place of files.")
    dataset_config_name: str | None = option(None, "The dataset's configuration, such as de-en.")
    train_file: str | None = option(None, "The training data.")
    validation_file: str | None = option(None, "The validation data; by default a part of any training data.")
    test_file: str | None = option(None, "The test data.")
    max_train_samples: int | None = option(None, "Use only the first N training rows.")
    max_eval_samples: int | None = option(None, "Use only the first N validation rows.")
    max_predict_samples: int | None = option(None, "Use only the first N test rows.")
    overwrite_output_dir: bool = option(False, "Replace a run that is already in output_dir.")
    early_stopping_patience: int | None = option(
        None, "Stop after this many evaluations without a better validation NLL, and keep the best checkpoint."
    )
    use_lora: bool = option(False, "Train LoRA adapters in place of the whole model.")
    lora_r: int = option(8, "The adapters' rank. Their alpha is twice that.")
    lora_target_modules: list[str] | None = option(
        None, "The layers to adapt; all linear ones but the head by default."
    )
    show_examples: int | None = option(
        None, "Print this many training rows as the model sees them, with what it learns."
    )
    fold_calibration: bool = option(
        False, "Write the repair into the saved weights, so that they are calibrated as they are."
    )

    def __post_init__(self) -> None:
        Request.__post_init__(self)
        FileFormat.__post_init__(self)
        if self.group_column == "none":  # For `calibrate`, in place of a stored one.
            self.group_column = None
        for setting in fields(self):
            value = getattr(self, setting.name)
            if type(value) is int and value < 1:
                raise InputError(f"--{setting.name} is {value}, but must be at least 1.")
        if self.dataset_name and (self.train_file or self.validation_file or self.test_file):
            raise InputError("Both --dataset_name and data files are given. Keep one of the two.")

    def check_against(self, args: Any) -> None:
        """Refuse flags that do not go with the training arguments."""

    def has_validation(self, args: Any) -> bool:
        return bool(args.do_eval and (args.do_train or self.validation_file or self.dataset_name or not self.has_data))

    @property
    def data_flags(self) -> dict[str, Any]:
        """Those that said how to read the rows. A run keeps them, so that `check` and `calibrate` read alike."""
        names = (each.name for each in fields(self) if each.name.endswith(_OF_THE_DATA))
        own = (name for name in names if name not in ("group_column", "correct_column"))
        return {name: getattr(self, name) for name in own if getattr(self, name)}

    @property
    def has_data(self) -> bool:
        return bool(self.dataset_name or self.train_file or self.validation_file or self.test_file)


@dataclass
class TokenOptions(RecipeOptions):
    """For recipes whose model writes text.

    Example:
        @dataclass
        class Options(TokenOptions):
            num_beams: int = option(4, "The beam size.")
    """

    main_flags: ClassVar[tuple[str, ...]] = ("use_lora", "grader", "min_quality")

    def check_against(self, args: Any) -> None:
        if self.repair in ("platt", "vector", "matrix") or self.coverage is not None:
            raise InputError(
                "--coverage, and the repairs platt, vector and matrix, are for classifiers. Leave them out."
            )
        if self.fold_calibration and getattr(self, "desmooth", False):
            raise InputError("--desmooth on top of --fold_calibration would correct twice. Keep one of the two.")


@dataclass
class ScratchOptions(TokenOptions):
    """For recipes that can build a small text model.

    Example:
        @dataclass
        class Options(ScratchOptions):
            num_beams: int = option(4, "The beam size.")
    """

    main_flags = ("from_scratch", *TokenOptions.main_flags)

    from_scratch: bool = option(False, "Train a small model and its tokenizer from nothing.")
    vocab_size: int = option(8000, "From scratch: the most tokens that the tokenizer may have.")
    hidden_size: int = option(256, "From scratch: the model's width, a multiple of 16.")
    num_layers: int = option(3, "From scratch: the number of layers, in encoder and decoder each.")
    dropout: float = option(0.1, "From scratch: the dropout rate.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.from_scratch and self.model_name_or_path:
            raise InputError("Both --from_scratch and --model_name_or_path are given. Keep one of the two.")
        if self.from_scratch and self.use_lora:
            raise InputError("--from_scratch trains a whole new model, so it cannot go with --use_lora.")
        if self.hidden_size % 16 or not 0 <= self.dropout < 1:
            raise InputError("--hidden_size must be a multiple of 16, and --dropout must lie in [0, 1).")

    def check_against(self, args: Any) -> None:
        super().check_against(args)
        if self.from_scratch and not args.do_train:
            raise InputError(
                "--from_scratch cannot go with --do_train false: an untrained model has nothing to measure."
            )


def smoothing_of_tokens(is_new_model: bool = False, fine_tuning_start: float = 0.05) -> dict[str, Any]:
    """The defaults of a recipe whose model writes text: ε is steered, and is 0.1 where it cannot be.

    Example:
        defaults = {"output_dir": "runs/mine", **smoothing_of_tokens()}
    """
    return {
        "label_smoothing_factor": 0.1,
        "smoothing_prior": "unigram" if is_new_model else "uniform",
        "when_steered": {
            "smoothing_schedule": "auto",
            "label_smoothing_factor": 0.1 if is_new_model else fine_tuning_start,
            "smoothing_prior": "unigram",
        },
    }
