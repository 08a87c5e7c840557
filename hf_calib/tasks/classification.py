"""Classifiers of texts and of images, with one class for each row or any number of labels."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from PIL import Image

from hf_calib.calibration.repairs import Repair
from hf_calib.errors import InputError
from hf_calib.io.columns import IMAGE_FILE_NAMES, IMAGE_NAMES
from hf_calib.io.flags import UTF_8, FileFormat
from hf_calib.io.images import as_images, image_suffixes, in_rgb, open_image
from hf_calib.io.inputs import Inputs, media_folder, media_inputs, name_in, stored_cell
from hf_calib.io.labels import class_key, spelling
from hf_calib.io.tables import is_table
from hf_calib.metrics.duplicates import image_fingerprint
from hf_calib.metrics.predictions import Predictions
from hf_calib.outputs.base import Outputs, Reference
from hf_calib.outputs.classes import NO_CLASS, LabelOutputs
from hf_calib.tasks.options import USUAL_LENGTH, ImageOptions, TextClassifierOptions
from hf_calib.tasks.runner import Data, Encoded, Input, Loaded, Preprocessed, Runner
from hf_calib.tasks.task import LoadedModel, Task, is_blank, no_known_label, text_flags
from hf_calib.types import Cell, Cells, Collator, Examples, Json

if TYPE_CHECKING:
    from transformers import Seq2SeqTrainingArguments

PIPELINE_USAGE = """from transformers import pipeline

classify = pipeline("{}", model=$location)
print(classify($example))"""


@dataclass(frozen=True)
class Labels(Task):
    """Any classifier that gives a row several labels, such as a model of your own."""

    name = "labels"
    outputs: ClassVar[type[Outputs]] = LabelOutputs
    unlabelled = "-1"

    def forward(self, runner: Runner, given: Preprocessed, repair: Repair) -> Predictions:
        rows, truth = runner.predict_logits(given.rows)
        logits, known = np.stack(rows), self.class_names(runner)
        names = [known.get(label, str(label)) for label in range(logits.shape[1])]
        return Predictions.from_label_logits(logits, np.zeros(logits.shape) if truth is None else truth, names)

    def references(self, loaded: Loaded, cells: Sequence[Cell], inputs: Inputs) -> list[Reference | None]:
        """As in training, a blank cell is a row with none of the labels, unless the whole column is blank."""
        from hf_calib.tasks.label_sets import labels_by_cell, marked_labels

        names = [name for _, name in sorted(self.class_names(loaded).items())]
        if all(cell is None for cell in cells):
            cells = [marked_labels(row, names) for row, _ in inputs.rows()]
        if self.unlabelled not in names:
            cells = [None if class_key(cell) == self.unlabelled else cell for cell in cells]
        if all(map(is_blank, cells)):
            return [None] * len(cells)
        texts = [json.dumps(cell, default=str) if isinstance(cell, list) else spelling(cell) for cell in cells]
        listed = labels_by_cell(texts, (self.data_flags or {}).get("label_separator"))
        sets, keys = [{*map(class_key, listed[text])} for text in texts], [*map(class_key, names)]
        if (given := set().union(*sets)) and not given & {*keys}:
            raise InputError(no_known_label(given, names))
        # No answer is right for a row that has a label which the model lacks.
        rows = [np.isin(keys, [*own]) if own <= {*keys} else np.full(len(keys), NO_CLASS) for own in sets]
        return [None if cell is None else row for cell, row in zip(cells, rows, strict=True)]


@dataclass(frozen=True)
class TextClasses(Task):
    """A classifier of texts. Where the data has several labels a row, `load_model` gives a task for those.

    Example:
        data = recipe.arrange(TextClasses.load_dataset(options))
    """

    name = "text_classes"
    options = TextClassifierOptions
    hub_task = "text-classification"
    usage = PIPELINE_USAGE.format(hub_task)
    pipeline_input = "$example"

    @classmethod
    def load_dataset(cls, options: TextClassifierOptions) -> Data:
        from hf_calib.tasks.class_data import read_labelled_texts

        return read_labelled_texts(options, options.text_column, options.text_pair_column)

    @classmethod
    def load_model(cls, options: TextClassifierOptions, args: Seq2SeqTrainingArguments, data: Data) -> LoadedModel:
        from hf_calib.data.models import takes_several_labels
        from hf_calib.modeling.loading import length_limit, load_tokenizer
        from hf_calib.tasks.models import load_classifier, trainable

        model = load_classifier("text", options.model_name, data.class_names, options, args.do_train)
        tokenizer = load_tokenizer(options.model_name)
        # A decoder classifies from its last token, which it finds by the padding.
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        model.config.pad_token_id = tokenizer.pad_token_id
        limit = length_limit(model, tokenizer, "--max_seq_length", options.max_seq_length, USUAL_LENGTH)
        kind = TextLabels if takes_several_labels(model) and cls is TextClasses else cls
        return LoadedModel(kind(max_length=limit, **data.settings), trainable(model, "text", options), tokenizer)

    def encode(
        self, loaded: Loaded, data: Data, options: TextClassifierOptions, args: Seq2SeqTrainingArguments
    ) -> Encoded:
        from hf_calib.tasks.class_data import labelled_splits, macro_f1, prior_from_files, tokenise_labelled
        from hf_calib.tasks.models import classes_of_model

        names = classes_of_model(loaded.model)
        rows = tokenise_labelled(data.tables, names, loaded.processor, self.max_length or USUAL_LENGTH)
        splits = labelled_splits(rows, data.tables, "text")
        return Encoded(rows.get("train"), splits, None, macro_f1, prior_from_files(options, args, names))

    def flags(self) -> Json:
        return text_flags(self)


@dataclass(frozen=True)
class TextLabels(Labels, TextClasses):
    name = "text_labels"

    def flags(self) -> Json:
        return text_flags(self) | {"multi_label": True}


@dataclass(frozen=True)
class ImageClasses(Task):
    """A classifier of images. Where the data has several labels a row, `load_model` gives a task for those.

    Example:
        data = recipe.arrange(ImageClasses.load_dataset(options))
    """

    name = "image_classes"
    options = ImageOptions
    role = "image"
    hub_task = "image-classification"
    usage = """from PIL import Image
from transformers import pipeline

classify = pipeline("image-classification", model=$location)
print(classify(Image.new("RGB", (224, 224))))  # Or the path of an image."""
    pipeline_input = 'Image.new("RGB", (224, 224))'

    @classmethod
    def load_dataset(cls, options: ImageOptions) -> Data:
        from hf_calib.tasks.image_data import DIGITS_NAME, read_image_splits

        tables, names = read_image_splits(options)
        sample_name = None if options.has_data else DIGITS_NAME
        return Data(tables, "image", "an image", class_names=names, sample_name=sample_name)

    @classmethod
    def load_model(cls, options: ImageOptions, args: Seq2SeqTrainingArguments, data: Data) -> LoadedModel:
        from hf_calib.data.models import takes_several_labels
        from hf_calib.tasks.image_models import load_image_classifier, note_depth, small_image_model, usual_rate
        from hf_calib.tasks.models import trainable

        if name := options.model_name_or_path:
            model, processor = load_image_classifier(name, data.class_names, options, args.do_train)
        elif args.do_train:
            model, processor = small_image_model(data.tables["train"], data.class_names, options)
        else:
            raise InputError("--do_train false needs a trained model. Give --model_name_or_path.")
        if args.do_train and options.conventions.sees_whole_images:
            note_depth(processor, data.tables)
        kind = ImageLabels if takes_several_labels(model) and cls is ImageClasses else cls
        rate = usual_rate(model, options)
        return LoadedModel(kind(), trainable(model, "image", options), processor, rate)

    def encode(self, loaded: Loaded, data: Data, options: ImageOptions, args: Seq2SeqTrainingArguments) -> Encoded:
        from hf_calib.tasks.class_data import labelled_splits, macro_f1, prior_from_files
        from hf_calib.tasks.image_models import image_collator, process_images
        from hf_calib.tasks.models import classes_of_model

        names = classes_of_model(loaded.model)
        prior = prior_from_files(options, args, names)
        rows = process_images(data.tables, names, loaded.processor, args)
        splits = labelled_splits(rows, data.tables, "input")
        collator = image_collator(loaded.processor, options, args, rows.get("train"))
        return Encoded(rows.get("train"), splits, collator, macro_f1, prior)

    def open_inputs(self, rows: Path | Examples, columns: Sequence[str] = (), form: FileFormat = UTF_8) -> Inputs:
        if not isinstance(rows, Path):
            return super().open_inputs(as_images(rows), columns, form)
        if rows.is_dir() and (table := next(filter(is_table, rows.glob("metadata.*")), None)):
            rows = table
        if images := media_inputs(rows, self.role, image_suffixes()):
            return images
        inputs = super().open_inputs(rows, columns, form)
        return replace(inputs, folder=media_folder(rows, (inputs.cell_of(cells) for cells, _ in inputs.rows())))

    def preprocess(self, loaded: Loaded, cell: Cell, others: Cells, folder: Path) -> Input:
        from hf_calib.data.images import depth_for, pixel_values

        if isinstance(cell, Image.Image):
            image = in_rgb(cell, "", depth_for(loaded.processor))
        else:
            image = open_image(stored_cell(cell, folder), name_in(cell), depth_for(loaded.processor))
        return Input({"pixel_values": pixel_values(loaded.processor, [image])[0]}, fingerprint=image_fingerprint(image))

    def collator(self, loaded: Loaded) -> Collator:
        from torch.utils.data import default_collate

        return default_collate

    def _input_names(self) -> list[str]:
        return [*IMAGE_NAMES, *IMAGE_FILE_NAMES]


@dataclass(frozen=True)
class ImageLabels(Labels, ImageClasses):
    name = "image_labels"
