"""What a recipe declares its flags with. Nothing here imports torch, so `--help` answers at once."""

__all__ = [
    "ClassifierOptions",
    "ImageOptions",
    "InputError",
    "RecipeOptions",
    "ScratchOptions",
    "TokenOptions",
    "entry_point",
    "option",
    "parse",
    "smoothing_of_tokens",
]
from hf_calib.errors import InputError, entry_point
from hf_calib.io.flags import option
from hf_calib.run.options import RecipeOptions, ScratchOptions, TokenOptions, smoothing_of_tokens
from hf_calib.tasks.classes.options import ClassifierOptions
from hf_calib.tasks.images.options import ImageOptions
from hf_calib.trainer.flags import parse
