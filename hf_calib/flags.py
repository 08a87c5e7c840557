"""What a recipe declares its flags with. Nothing here imports torch, so `--help` answers at once."""

__all__ = [
    "ChoiceOptions",
    "ClassifierOptions",
    "ImageOptions",
    "InputError",
    "LanguageModelOptions",
    "RecipeOptions",
    "ScratchOptions",
    "SummaryOptions",
    "TagOptions",
    "TextClassifierOptions",
    "TokenOptions",
    "TranscriptOptions",
    "TranslationOptions",
    "entry_point",
    "option",
    "parse",
    "smoothing_of_tokens",
]
from hf_calib.errors import InputError, entry_point
from hf_calib.io.flags import option
from hf_calib.recipe.flags import parse
from hf_calib.tasks.options import (
    ChoiceOptions,
    ClassifierOptions,
    ImageOptions,
    LanguageModelOptions,
    RecipeOptions,
    ScratchOptions,
    SummaryOptions,
    TagOptions,
    TextClassifierOptions,
    TokenOptions,
    TranscriptOptions,
    TranslationOptions,
    smoothing_of_tokens,
)
