"""The flags of the recipes for images."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from hf_calib.errors import InputError
from hf_calib.io.flags import option
from hf_calib.tasks.classes.options import ClassifierOptions


@dataclass
class ImageOptions(ClassifierOptions):
    """For a recipe that reads images.

    Example:
        @dataclass
        class Options(ImageOptions):
            label_noise: float = option(0.0, "The share of labels to change.")
    """

    main_flags = ("image_column", *ClassifierOptions.main_flags, "crop", "flip", "corruptions")
    defaults_in_words: ClassVar[dict[str, str]] = {"learning_rate": "by the kind of model"}

    image_column: str | None = option(None, "The column of images in a table; by default image or img.")
    architecture: str | None = option(
        None, "The small new model: resnet, unless one of the ViT's sizes is given.", choices=["resnet", "vit"]
    )
    image_size: int | None = option(None, "A small model's input size; by default from the data, up to 64.")
    patch_size: int | None = option(None, "The small ViT's patch size; by default an eighth of the image.")
    hidden_size: int = option(
        96, "The small ViT's width, a multiple of 4. With --architecture resnet, that of its last block, else 128."
    )
    num_layers: int = option(4, "The small ViT's depth.")
    crop: bool | None = option(
        None, "Crop training images at random, out of an eighth of padding. By default a long run gets half of that."
    )
    flip: bool | None = option(None, "Flip training images at random, which turns a b into a d; off by default.")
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

    def _check_corruptions(self) -> None:
        from hf_calib.vision import corruptions

        if self.corruptions_dir:
            corruptions.official_files(Path(self.corruptions_dir))
        else:
            corruptions.library()
