"""Names for the values that have no class of their own, or whose class depends on the model."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Json = dict[str, Any]  # An object that is stored or printed as JSON.
Settings = Mapping[str, Any]  # Flags or keyword arguments, by name.

Cell = Any  # A value of a table: text, a number, a list, an image's bytes.
Cells = dict[str, Cell]  # A row of a table, by column.

Example = Any  # One example as a collator takes it; as a rule a dict of token lists or tensors.
Examples = Any  # A dataset of them: a list, a `datasets.Dataset`, a torch dataset or a stream.
Batch = Mapping[str, Any]  # A model's keyword arguments; mostly tensors.
MutableBatch = dict[str, Any]
Collator = Callable[[list[Example]], Any]

Processor = Any  # A tokenizer, an image processor or a processor of both; None where a model has none.
ModelOutput = Any  # What `forward` returns: a mapping, a tuple or a tensor.


Result = TypeVar("Result")
