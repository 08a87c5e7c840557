"""Train only a head, on a pretrained image model's features. They are computed once, and kept for the next run.

This is how a script of your own joins a study. For a model to deploy, use classify_images.py --freeze_backbone.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from datasets import Dataset
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils.data import StackDataset
from transformers import AutoImageProcessor, AutoModel, PreTrainedConfig, PreTrainedModel, set_seed

from hf_calib import steps
from hf_calib.flags import ImageOptions, entry_point, option, parse


@dataclass
class Options(ImageOptions):
    """Train a head on frozen features."""

    default_model = "facebook/dinov2-small"
    allows_several_labels = False

    feature_dir: str = option("runs/features", "Where the features are kept between runs.")


def defaults(options: Options) -> dict[str, Any]:
    return {"output_dir": "runs/frozen_head", "per_device_train_batch_size": 128, "per_device_eval_batch_size": 1024}


class Head(PreTrainedModel):
    main_input_name = "features"

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def forward(self, features: Tensor, labels: Tensor | None = None) -> dict[str, Tensor]:
        logits = self.classifier(features)
        return {"logits": logits} if labels is None else {"loss": F.cross_entropy(logits, labels), "logits": logits}


@torch.no_grad()
def features_of(rows: Dataset, options: Options, device: torch.device) -> Tensor:
    name, side = options.model_name, options.image_size
    digest = hashlib.sha256(f"{name} {side} {options.dtype}".encode())
    for image in rows["image"][:]:
        digest.update(image["bytes"] or Path(image["path"]).read_bytes())
    kept = Path(options.feature_dir, f"{digest.hexdigest()}.safetensors")
    if not kept.exists():
        sizes = {"size": {"height": side, "width": side}, "do_center_crop": False} if side else {}
        backbone = AutoModel.from_pretrained(name, dtype=options.dtype, use_kernels=False).to(device)
        loaded = steps.LoadedModel(steps.ImageClasses(), backbone, AutoImageProcessor.from_pretrained(name, **sizes))
        parts = []
        for batch in rows.iter(32):
            inputs = [loaded.task.preprocess(loaded, image, {}, Path()) for image in batch["image"]]
            pixels = torch.stack([given.row["pixel_values"] for given in inputs])
            parts.append(backbone(pixels.to(device, backbone.dtype)).pooler_output.flatten(1).float().cpu())
        kept.parent.mkdir(parents=True, exist_ok=True)
        save_file({"features": torch.cat(parts)}, kept.with_suffix(".part"))
        kept.with_suffix(".part").replace(kept)
    return load_file(kept)["features"]


@entry_point()
def main(argv: Sequence[str] | None) -> None:
    options, args = parse(Options, argv, defaults)
    with steps.Recipe(options, args) as recipe:
        data = recipe.arrange(steps.ImageClasses.load_dataset(options))
        features = {name: features_of(table, options, args.device) for name, table in data.tables.items()}
        # Loading the backbone draws random numbers, and only the first run does that.
        set_seed(args.seed)
        config = PreTrainedConfig(hidden_size=features["train"].shape[1], id2label=dict(enumerate(data.class_names)))
        loaded, splits = steps.LoadedModel(steps.Task(), Head(config), None), {}
        for name, table in data.tables.items():
            labels = loaded.task.references(loaded, table["label"][:], loaded.task.open_inputs(table["input"][:]))
            rows: dict[str, Any] = {"features": features[name], "labels": labels}
            splits[name] = steps.Split(StackDataset(**rows), {"input": table["input"][:]})
        encoded = steps.Encoded(splits.pop("train").rows, splits)
        trainer = steps.CalibTrainer(loaded.model, args, train_dataset=encoded.train, eval_dataset=encoded.validation)
        recipe.train(trainer, loaded.task, encoded)
        recipe.save_report()


if __name__ == "__main__":
    main(None)
