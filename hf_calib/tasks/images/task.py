"""Classifiers of images: with one class for each, or with any number of labels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from hf_calib.io.columns import IMAGE_NAMES
from hf_calib.io.formats import FileFormat
from hf_calib.io.media import media_inputs, name_in, stored_cell
from hf_calib.io.unlabelled import Inputs
from hf_calib.run.model_info import ModelInfo
from hf_calib.run.scorer import Scorer
from hf_calib.run.task import Input, Task
from hf_calib.tasks.classes.task import Classes
from hf_calib.tasks.labels.task import Labels

if TYPE_CHECKING:
    from hf_calib.run.saved import SavedModel

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")


class _ReadsImages(Task):
    role = "image"
    recipe = "classify-images"
    hub_task = "image-classification"
    usage = """from PIL import Image
from transformers import pipeline

classify = pipeline("image-classification", model=$location)
print(classify(Image.new("RGB", (224, 224))))  # Or the path of an image."""

    @classmethod
    def runs(cls, model: ModelInfo, settings: Mapping[str, Any]) -> bool:
        return (
            cls.__module__ == __name__
            and model.is_a("ImageClassification")
            and model.several_labels == cls.several_labels
        )

    def usual_columns(self) -> list[str]:
        return [*IMAGE_NAMES, "path", "file"]

    def open_inputs(self, path: Path, columns: Sequence[str] | None, form: FileFormat) -> Inputs:
        return media_inputs(path, self.role, IMAGE_SUFFIXES) or super().open_inputs(path, columns, form)

    def read(self, scorer: Scorer, cell: Any, others: Mapping[str, Any], folder: Path) -> Input:
        from hf_calib.tasks.images.data import in_rgb, open_image

        image = (
            in_rgb(cell, "") if isinstance(cell, Image.Image) else open_image(stored_cell(cell, folder), name_in(cell))
        )
        return Input(_row(scorer, image))

    def collator(self, scorer: Scorer) -> Callable[[list[Any]], Any]:
        from torch.utils.data import default_collate

        return default_collate

    def sample_batch(self, model: "SavedModel", texts: list[str]) -> dict[str, Any]:
        from sklearn.datasets import load_sample_images

        return model.batch([_row(model, Image.fromarray(pixels)) for pixels in load_sample_images().images])


def _row(scorer: Scorer, image: Image.Image) -> dict[str, Any]:
    return {"pixel_values": scorer.processing_class([image], return_tensors="pt")["pixel_values"][0]}


@dataclass
class ImageClasses(_ReadsImages, Classes):
    """A classifier of images.

    Example:
        run.train_and_measure(trainer, ImageClasses(), splits)
    """

    name = "image_classes"
    pipeline_input = 'Image.new("RGB", (224, 224))'


@dataclass
class ImageLabels(_ReadsImages, Labels):
    name = "image_labels"
