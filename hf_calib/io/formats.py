"""What a user can say about how a file is to be read. The recipes and the commands take these same flags."""

import codecs
from dataclasses import dataclass
from typing import cast

from hf_calib.errors import InputError
from hf_calib.io.flags import Flags, option


@dataclass
class FileFormat(Flags):
    encoding: str = option("utf-8", "The encoding of text files, such as latin-1, cp1252 or utf-16.")
    column_names: list[str] | None = option(
        None, "For a CSV or TSV file without a header: its columns' names, in order."
    )
    sheet: str | None = option(None, "In a workbook: the sheet to read, where several could be meant.")

    def __post_init__(self) -> None:
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise InputError(
                f"--encoding is {self.encoding!r}, which is unknown. Try utf-8, latin-1 or utf-16."
            ) from None
        if self.column_names and len(self.column_names) == 1:
            self.column_names = self.column_names[0].split(",")


@dataclass
class PredictionFormat(FileFormat):
    positive_label: str | None = option(None, "The label that a single column of probabilities refers to.")
    label_column: str | None = option(None, "The column of true labels.")
    prediction_column: str | None = option(None, "The column of predicted labels.")
    confidence_column: str | None = option(None, "The column with the probability of the predicted label.")
    probability_column: str | None = option(None, "The column with the probability of the positive one of two classes.")
    class_columns: list[str] | None = option(None, "The columns with each class's probability, in the labels' order.")
    quality_column: str | None = option(None, "For generated sentences: the column that says how good each is.")
    labels: str | None = option(None, "For an .npy file of logits or probabilities: the .npy file of its labels.")
    # `report` sets it, from --correct_column.
    verdict_column = cast(str | None, None)


UTF_8 = FileFormat()
