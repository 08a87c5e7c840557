"""What tells a model's task, where no record names it: from the model itself, or from its files alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_calib.io.atomic import read_json

_GENERATING = ("CausalLM", "LMHeadModel", "ConditionalGeneration", "Seq2SeqLM")
_ADAPTED = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
}


@dataclass(frozen=True)
class ModelInfo:
    """`classes` has the names of the model's class and its bases. `targets` is known once a trainer has probed it.

    Attributes:
        targets: "row" for one label a row; "classes" for a class at each position; "tokens"; or "".
    """

    classes: tuple[str, ...]
    is_seq2seq: bool = False
    generates: bool = False
    several_labels: bool = False
    input_name: str = "input_ids"
    targets: str = ""

    def is_a(self, part_of_name: str) -> bool:
        return any(part_of_name in name for name in self.classes)

    @classmethod
    def of(cls, model: Any, behaviour: Any = None) -> "ModelInfo":
        from hf_calib.data.models import base_model, is_seq2seq, takes_several_labels
        from hf_calib.modeling.behaviour import predicts_tokens

        model, targets = base_model(model), ""
        if behaviour is not None:
            targets = (
                "row" if behaviour.one_label_per_row else "tokens" if predicts_tokens(model, behaviour) else "classes"
            )
        return cls(
            tuple(parent.__name__ for parent in type(model).__mro__),
            is_seq2seq(model),
            hasattr(model, "can_generate") and model.can_generate(),
            takes_several_labels(model) or (behaviour is not None and behaviour.alignment.several_labels),
            getattr(model, "main_input_name", ""),
            targets,
        )

    @classmethod
    def of_folder(cls, folder: Path) -> "ModelInfo":
        config, adapter = (read_json(folder / name) for name in ("config.json", "adapter_config.json"))
        adapted = (adapter.get("auto_mapping") or {}).get("base_model_class") or _ADAPTED.get(
            adapter.get("task_type", ""), ""
        )
        name = (config.get("architectures") or [adapted])[0]
        return cls(
            (name,),
            bool(config.get("is_encoder_decoder")) or "Seq2Seq" in name or name.startswith("Whisper"),
            name.endswith(_GENERATING),
            config.get("problem_type") == "multi_label_classification",
            "input_features" if name.startswith("Whisper") else "input_ids",
        )
