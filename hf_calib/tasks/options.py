"""The flags of each task. Nothing heavy is imported here, so that `--help` answers at once."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from hf_calib.calibration.request import Request, ThresholdRequest
from hf_calib.errors import InputError
from hf_calib.io.columns import LABEL_NAMES, LastResort, Layout, names_for
from hf_calib.io.flags import FileFormat, option
from hf_calib.types import Json

if TYPE_CHECKING:
    from transformers import Seq2SeqTrainingArguments

USUAL_LENGTH, SUMMARY_SOURCE_LENGTH, SUMMARY_LENGTH = 256, 512, 128
TEXT_BLOCK, CHAT_BLOCK = 512, 2048
SLOT = "{text}"
_OF_THE_DATA = ("_column", "_columns", "label_separator", "tag_names", "answer_format", "max_target_length")


@dataclass(frozen=True)
class Conventions:
    """What no flag chooses. A resumed run keeps those of the release that began it; see `recipe/flags.py`."""

    holds_out_distinct_inputs: bool = True
    keeps_near_duplicates_together: bool = True
    mends_targets: bool = True
    scales_with_the_data: bool = True
    sees_whole_images: bool = True
    reserves_half_for_promises: bool = False
    suits_small_data: bool = True
    probes_every_head: bool = True
    new_head_has_own_rate: bool = True
    learns_forced_tokens: bool = False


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
    default_model: ClassVar[str] = ""
    eval_batch_size: ClassVar[int] = 32  # On a CPU, unless a flag or the recipe's defaults say otherwise.
    # `parse` sets these two: the flags that the user gave, and how the release that began this run did things.
    given = frozenset[str]()
    conventions = Conventions()
    from_scratch = False  # A flag of the recipes that can build a model.

    model_name_or_path: str | None = option(None, "A model on the Hub, or a folder that holds one.")
    dtype: str = option("float32", "The type to load the weights in.", choices=["float32", "bfloat16", "auto"])
    dataset_name: str | None = option(None, "A dataset on the Hub, in place of files.")
    dataset_config_name: str | None = option(None, "The dataset's configuration, such as de-en.")
    train_split: str | None = option(None, "The dataset's split to train on; by default train.")
    validation_split: str | None = option(None, "The one to validate on; by default validation, dev or eval.")
    test_split: str | None = option(None, "The one to test on; by default test.")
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
        None, "Print this many training rows as the model sees them, and save a picture of images."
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

    def check_against(self, args: "Seq2SeqTrainingArguments") -> None:
        """Refuse flags that do not go with the training arguments."""

    def idle_flags(self, args: "Seq2SeqTrainingArguments") -> dict[str, str]:
        """The flags that would do nothing in this run, each with the reason."""
        idle = {} if self.use_lora else dict.fromkeys(("lora_r", "lora_target_modules"), "without --use_lora")
        splits = () if self.dataset_name else ("train_split", "validation_split", "test_split")
        return idle | dict.fromkeys(splits, "without --dataset_name")

    def has_validation(self, args: "Seq2SeqTrainingArguments") -> bool:
        return bool(args.do_eval and (args.do_train or self.validation_file or self.dataset_name or not self.has_data))

    @property
    def data_flags(self) -> Json:
        """The flags that said how to read the rows. A run keeps them, so that `check` and `calibrate` read alike."""
        names = (each.name for each in fields(self) if each.name.endswith(_OF_THE_DATA))
        own = (name for name in names if name not in ("group_column", "correct_column"))
        return {name: getattr(self, name) for name in own if getattr(self, name)}

    @property
    def is_full_recipe(self) -> bool:
        """Whether a new model gets the training that suits real data, and not that of a quick demo."""
        return self.from_scratch and self.has_data and self.conventions.scales_with_the_data

    @property
    def model_name(self) -> str:
        return self.model_name_or_path or self.default_model

    @property
    def has_data(self) -> bool:
        return bool(self.dataset_name or self.train_file or self.validation_file or self.test_file)


@dataclass
class TokenOptions(RecipeOptions):
    """For recipes whose model writes text."""

    main_flags: ClassVar[tuple[str, ...]] = ("use_lora", "grader", "min_quality")

    def check_against(self, args: "Seq2SeqTrainingArguments") -> None:
        if self.repair in ("platt", "vector", "matrix") or self.coverage is not None:
            raise InputError(
                "--coverage, and the repairs platt, vector and matrix, are for classifiers. Leave them out."
            )
        if self.fold_calibration and getattr(self, "desmooth", False):
            raise InputError("--desmooth on top of --fold_calibration would correct twice. Keep one of the two.")


@dataclass
class ScratchOptions(TokenOptions):
    """For recipes that can build a small text model."""

    main_flags = ("from_scratch", *TokenOptions.main_flags)

    from_scratch: bool = option(False, "Train a small model and its tokenizer from nothing.")
    vocab_size: int = option(8000, "From scratch: the most tokens that the tokenizer may have.")
    hidden_size: int = option(256, "From scratch: the model's width, a multiple of 16.")
    num_layers: int = option(3, "From scratch: the number of layers, in encoder and decoder each.")
    dropout: float = option(0.1, "From scratch: the dropout rate. A translator's grows with the epochs.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.from_scratch and self.model_name_or_path:
            raise InputError("Both --from_scratch and --model_name_or_path are given. Keep one of the two.")
        if self.from_scratch and self.use_lora:
            raise InputError("--from_scratch trains a whole new model, so it cannot go with --use_lora.")
        if self.hidden_size % 16 or not 0 <= self.dropout < 1:
            raise InputError("--hidden_size must be a multiple of 16, and --dropout must lie in [0, 1).")

    def idle_flags(self, args: "Seq2SeqTrainingArguments") -> dict[str, str]:
        # A study measures a new model again under the flags that built it.
        sizes = () if self.from_scratch or not args.do_train else ("vocab_size", "hidden_size", "num_layers", "dropout")
        return super().idle_flags(args) | dict.fromkeys(sizes, "without --from_scratch")

    def check_against(self, args: "Seq2SeqTrainingArguments") -> None:
        super().check_against(args)
        if self.from_scratch and not args.do_train:
            raise InputError(
                "--from_scratch cannot go with --do_train false: an untrained model has nothing to measure."
            )


def smoothing_of_tokens(is_new_model: bool = False, fine_tuning_start: float = 0.05) -> Json:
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


@dataclass
class ClassifierOptions(RecipeOptions, ThresholdRequest):
    """For a recipe whose model gives classes or labels."""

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
    label_map: list[str] | None = option(None, "Rename the model's classes to the data's, as in LOC=location.")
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

    def check_against(self, args: "Seq2SeqTrainingArguments") -> None:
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


@dataclass
class ImageOptions(ClassifierOptions):
    """For a recipe that reads images."""

    main_flags = ("image_column", *ClassifierOptions.main_flags, "crop", "flip", "corruptions")
    defaults_in_words: ClassVar[dict[str, str]] = {"learning_rate": "by the kind of model"}
    eval_batch_size = 16
    default_architecture: ClassVar[str | None] = None  # Of a new model. None leaves that to the sizes that are given.
    allows_several_labels: ClassVar[bool] = True

    image_column: str | None = option(None, "The column of images in a table; by default image or img.")
    architecture: str | None = option(
        None, "The small new model: resnet, unless one of the ViT's sizes is given.", choices=["resnet", "vit"]
    )
    image_size: int | None = option(
        None, "The images' side in pixels; by default the model's, or for a new one the data's, up to 64."
    )
    patch_size: int | None = option(None, "The small ViT's patch size; by default an eighth of the image.")
    hidden_size: int = option(
        96, "The small ViT's width, a multiple of 4. With --architecture resnet, that of its last block, else 128."
    )
    num_layers: int = option(4, "The small ViT's depth.")
    crop: bool | None = option(
        None, "Crop training images at random, out of an eighth of padding. By default a long run gets half of that."
    )
    flip: bool | None = option(
        None,
        "Flip training images at random, which turns a b into a d. A new ViT does so if it seems safe.",
    )
    freeze_batch_norm: bool = option(True, "Keep a pretrained model's BatchNorm statistics as they are.")
    corruptions: bool = option(False, "Also measure under the 19 common corruptions.")
    corruptions_dir: str | None = option(None, "Take them from this unpacked CIFAR-10-C or CIFAR-100-C.")
    max_corruption_samples: int | None = option(
        None, "Images for each corruption and severity; 200, or all official ones."
    )
    max_diagnostic_samples: int = option(256, "Images for the margin, the sensitivity and the linearity.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.architecture and self.model_name_or_path:
            raise InputError("--architecture is for a new model, and --model_name_or_path names another. Keep one.")
        if self.use_lora and not self.model_name_or_path:
            raise InputError("--use_lora adapts a pretrained model. Name one with --model_name_or_path.")
        if self.corruptions_dir or self.corruptions:
            self._check_corruptions()

    def idle_flags(self, args: "Seq2SeqTrainingArguments") -> dict[str, str]:
        idle = super().idle_flags(args)
        if self.model_name_or_path and self.has_data and args.do_train:
            idle |= dict.fromkeys(("patch_size", "hidden_size", "num_layers"), "on a pretrained model")
        if not (self.corruptions or self.corruptions_dir):
            idle["max_corruption_samples"] = "without --corruptions"
        return idle

    def _check_corruptions(self) -> None:
        from hf_calib.vision import corruptions

        if self.corruptions_dir:
            corruptions.official_files(Path(self.corruptions_dir))
        else:
            corruptions.library()


@dataclass
class TranslationOptions(ScratchOptions):
    """The flags of `steps.Translation`."""

    default_model = "google-t5/t5-small"
    extra_metrics = ("bleu", "chrf")

    source_lang: str = option("en", "The source's language code, which also names its column or file extension.")
    target_lang: str = option("de", "The same for the target.")
    source_column: str | None = option(None, "The column of sources; by default named after the language, or source.")
    target_column: str | None = option(None, "The same for the targets.")
    source_prefix: str | None = option(None, "Text to put before each source. T5 gets its usual one by default.")
    max_source_length: int | None = option(None, f"Truncate sources to this many tokens; {USUAL_LENGTH} by default.")
    max_target_length: int | None = option(None, f"Truncate targets to this many tokens; {USUAL_LENGTH} by default.")
    desmooth: bool = option(False, "Undo the smoothing when generating with the trained model.")
    num_beams: int = option(4, "The beam size of generation.")


@dataclass
class SummaryOptions(TokenOptions):
    """The flags of `steps.Summary`."""

    default_model = "google-t5/t5-small"
    extra_metrics = ("rouge1", "rouge2", "rouge_l")
    eval_batch_size = 16

    text_column: list[str] | None = option(None, "The column to summarise, or several; by default text or article.")
    summary_column: str | None = option(None, "The column of summaries; by default summary, highlights or abstract.")
    source_prefix: str | None = option(None, "Text to put before each input. T5 gets `summarize: ` by default.")
    max_source_length: int | None = option(
        None, f"Truncate inputs to this many tokens; {SUMMARY_SOURCE_LENGTH} by default."
    )
    max_target_length: int | None = option(None, f"The most tokens of a summary; {SUMMARY_LENGTH} by default.")
    desmooth: bool = option(False, "Undo the smoothing when generating with the trained model.")
    num_beams: int = option(4, "The beam size of generation.")


@dataclass
class TranscriptOptions(TokenOptions):
    """The flags of `steps.Transcript`."""

    default_model = "openai/whisper-tiny"
    extra_metrics = ("wer", "cer")
    eval_batch_size = 8

    language: str | None = option(None, "The language that is spoken; by default the one that the model hears.")
    audio_column: str | None = option(None, "The column that holds or names the recordings; by default audio or path.")
    text_column: str | None = option(None, "The column of transcripts; by default text, sentence or transcription.")
    num_beams: int = option(1, "The beam size of generation.")


@dataclass
class LanguageModelOptions(ScratchOptions):
    """The flags of `steps.LanguageModel`. The default model follows from the data."""

    eval_batch_size = 8

    task: str | None = option(None, "By default, what the model was made for.", choices=["causal", "masked"])
    text_column: str | None = option(None, "The column of text; by default text.")
    prompt_column: str | None = option(None, "Or the column of prompts, which are not learned; by default prompt.")
    completion_column: str | None = option(None, "And that of their completions; by default completion.")
    messages_column: str | None = option(None, "Or the column of chats; by default messages or conversations.")
    instruction_column: str | None = option(None, "Or that of Alpaca's instructions; by default instruction.")
    output_column: str | None = option(None, "And that of the answers to them; by default output or response.")
    chat_template: str | None = option(None, "A Jinja file, or a model to take the template from.")
    block_size: int | None = option(
        None, f"The most tokens in a row; {TEXT_BLOCK} by default, or {CHAT_BLOCK} of chat."
    )
    stride: int | None = option(None, "How far the window moves when measuring long text; half a block by default.")
    mlm_probability: float = option(0.15, "The share of tokens that a masked LM predicts.")
    packing: bool = option(False, "Fill each training row with several documents, none of which sees another.")


@dataclass
class TagOptions(RecipeOptions):
    """The flags of `steps.Tags`."""

    default_model = "distilbert/distilbert-base-uncased"

    tokens_column: str | None = option(None, "In a table, the column that lists the words; by default tokens.")
    tags_column: str | None = option(
        None, "And that of their tags. In a CoNLL file, its number; in CoNLL-U, upos or xpos."
    )
    label_map: list[str] | None = option(None, "Rename the model's classes to the data's, as in LOC=location.")
    tag_names: list[str] | None = option(None, "Where tags are numbers: what each stands for, from 0 up.")
    max_seq_length: int | None = option(None, f"Read longer sentences in windows; {USUAL_LENGTH} tokens by default.")
    baseline: bool = option(True, "Compare with logistic regression on the same data.")


@dataclass
class TextClassifierOptions(ClassifierOptions):
    """The flags of `steps.TextClasses`."""

    default_model = "distilbert/distilbert-base-uncased"

    text_column: list[str] | None = option(None, "The column of text, or several to join; by default text or sentence.")
    text_pair_column: str | None = option(None, "The second text of a pair, such as hypothesis.")
    max_seq_length: int | None = option(None, f"Truncate texts to this many tokens; {USUAL_LENGTH} by default.")


@dataclass
class PromptOptions(TextClassifierOptions):
    """The flags of a language model that answers in your own label names."""

    eval_batch_size = 8

    labels: list[str] | None = option(None, "The classes, as the model is to write them.")
    prompt: str = option("{text}\nLabel:", "What the model reads, with {text} where the input goes.")

    def check_against(self, args: "Seq2SeqTrainingArguments") -> None:
        super().check_against(args)
        if SLOT not in self.prompt:
            raise InputError(f"--prompt needs {SLOT}, which is where each input goes.")


@dataclass
class ChoiceOptions(RecipeOptions):
    """The flags of `steps.Choices`."""

    default_model = "HuggingFaceTB/SmolLM2-135M"
    eval_batch_size = 8

    method: str = option(
        "likelihood",
        "Score each choice by the likelihood of its text, by that over its length, or list all and score the letters.",
        choices=["likelihood", "likelihood_per_letter", "letter"],
    )
    as_chat: bool = option(False, "Put each question through the model's chat template.")
    question_column: str | None = option(None, "The column of questions; by default question.")
    choices_column: str | None = option(None, "The column that lists the choices; by default choices, or A, B, C….")
    answer_column: str | None = option(None, "The column of right answers; by default answer or label.")
    answer_format: str | None = option(
        None,
        "How an answer names its choice, where the file leaves that open.",
        choices=["key", "letter", "from_0", "from_1", "text"],
    )

    def check_against(self, args: "Seq2SeqTrainingArguments") -> None:
        if args.do_train or self.train_file or self.use_lora:
            raise InputError("This recipe trains nothing. Give its questions as --validation_file and --test_file.")
        if self.fold_calibration or self.min_quality is not None:
            raise InputError("--fold_calibration and --min_quality are not for this recipe. For weights, run export.")
