"""The flags of the recipes for classifiers."""

from dataclasses import dataclass
from typing import Any, ClassVar

from hf_calib.calibration.request import ThresholdRequest
from hf_calib.errors import InputError
from hf_calib.io.columns import LABEL_NAMES, LastResort, Layout, names_for
from hf_calib.io.flags import option
from hf_calib.run.options import RecipeOptions


@dataclass
class ClassifierOptions(RecipeOptions, ThresholdRequest):
    """For a recipe whose model gives classes or labels.

    Example:
        @dataclass
        class Options(ClassifierOptions):
            text_column: str = option("text", "The column of text.")
    """

    extra_metrics = ("macro_f1",)
    main_flags: ClassVar[tuple[str, ...]] = (
        "label_column",
        "multi_label",
        "freeze_backbone",
        "use_lora",
        "head_temperature",
        "coverage",
    )

    label_column: str | None = option(None, "The column of labels; by default label, category or class.")
    positive_label: str | None = option(
        None, "Of two classes, the one that a threshold refers to; by default the last."
    )
    single_label: bool = option(False, "Take a label such as `billing, login` for one class, though it looks like two.")
    multi_label: bool = option(False, "A row may have any number of labels, though the data does not show it.")
    label_separator: str | None = option(None, "What stands between a cell's labels; by default , or ; or |.")
    indicator_columns: list[str] | None = option(None, "Columns of 0 and 1, one for each label that a row may have.")
    freeze_backbone: bool = option(False, "Train only the head.")
    linear_probe: bool = option(True, "Start a new head from logistic regression on the pretrained model's features.")
    baseline: bool = option(True, "Compare with logistic regression on the same data.")
    confusion_prior: str | None = option(None, "Smooth toward the confusions in this run's validation data, or file.")
    hierarchy_prior: str | None = option(
        None, "Smooth toward relatives: a table of `class` and its ancestors, broadest first."
    )
    similarity_prior: str | None = option(None, "Smooth toward like classes: a table of `class` and its embedding.")

    def check_against(self, args: Any) -> None:
        if self.threshold_rule and not self.has_validation(args):
            raise InputError("A threshold is chosen on validation data. Give some, and leave --do_eval on.")
        if self.use_lora and self.freeze_backbone:
            raise InputError(
                "--use_lora trains the backbone through adapters, and --freeze_backbone not at all. Keep one."
            )
        if self.single_label and self.asks_for_several_labels:
            raise InputError("--single_label contradicts the flags for several labels a row. Keep one or the other.")
        if self.label_column and self.indicator_columns:
            raise InputError("Both --label_column and --indicator_columns are given. Keep one of the two.")
        if self.names_grader:
            raise InputError(
                "--grader, --min_quality and --correct_column are for generated text. A class is right or wrong."
            )

    @property
    def label_columns(self) -> list[str]:
        return names_for(self.label_column, LABEL_NAMES)

    @property
    def asks_for_several_labels(self) -> bool:
        return bool(self.multi_label or self.label_separator or self.indicator_columns)

    def layouts(self, inputs: Layout) -> list[Layout]:
        """With a column of labels; or else with none, where each label may have a column of its own."""
        if self.indicator_columns:
            return [inputs]
        labelled = {**inputs, "label": self.label_columns}
        return [labelled] if self.label_column else [labelled, LastResort(inputs)]
