"""Does the analytic temperature help a pretrained ViT, and does it spare tuning the learning rate?

    python benchmarks/vit_temperature.py DATA FOLDER

So that some thousand runs fit a CPU, images have 112 px, the head reads the class token, and all layers but the last
are run once. `FOLDER` keeps their outputs and each run's predictions. It prints Markdown.
"""

import argparse
import itertools
import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoImageProcessor, AutoModel, get_cosine_schedule_with_warmup

from hf_calib import analytic_temperature, cumulative_spectral_gradient
from hf_calib.data.images import pixel_values
from hf_calib.flags import ImageOptions
from hf_calib.io.images import open_image
from hf_calib.metrics.comparison import difference_over_seeds
from hf_calib.metrics.intervals import Bootstrap, Estimate
from hf_calib.metrics.logistic import fit_logistic
from hf_calib.tasks.class_data import encoded_labels
from hf_calib.tasks.image_data import read_image_splits
from hf_calib.vision.head import NormalisedHead

MODELS = {"DINOv2-S": "facebook/dinov2-small", "ViT-B": "google/vit-base-patch16-224"}
ROWS = {"cifar10": (512, 300, 500), "digits": (512, 180, 360), "cifar100": (1024, 300, 500)}
SPLITS, SEEDS, SIDE, BATCH, STEPS, RANK = ("train", "validation", "test"), (0, 1, 2), 112, 32, 64, 8
RATES = {"AdamW": (1e-4, 1e-3, 1e-2, 1e-1), "SGD": (1e-3, 1e-2, 1e-1, 1.0)}
DEFAULT_RATE = {"AdamW": 1e-3, "SGD": 1e-2}
FORMULAS, GRID = ("sqrt", "no_csg", "auto"), ("1", "4", "64")


class Adapted(nn.Module):
    """A frozen linear layer with a LoRA adapter, whose alpha is twice its rank."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.layer = layer
        self.down, self.up = nn.Linear(layer.in_features, RANK, False), nn.Linear(RANK, layer.out_features, False)
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layer(inputs) + 2 * self.up(self.down(inputs))


def last_layer(model: Any) -> tuple[Any, nn.Module, nn.Module]:
    """And its two normalisations."""
    if hasattr(model, "layers"):
        return model.layers[-1], model.layers[-1].layernorm_before, model.layers[-1].layernorm_after
    return model.encoder.layer[-1], model.encoder.layer[-1].norm1, model.encoder.layer[-1].norm2


class LastLayer(nn.Module):
    """For the class token alone, with adapters on all but the keys and values."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        layer, self.before, self.after = last_layer(model)
        adapted = (layer.attention.q_proj, layer.attention.o_proj, layer.mlp.fc1, layer.mlp.fc2)
        self.query, self.output, self.fc1, self.fc2 = map(Adapted, adapted)
        self.scales = [getattr(layer, name, nn.Identity()) for name in ("layer_scale1", "layer_scale2")]
        self.final = model.layernorm

    def forward(self, token: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        query = self.query(self.before(token)).view(len(token), keys.shape[1], 1, -1)
        token = token + self.scales[0](self.output(F.scaled_dot_product_attention(query, keys, values).flatten(1)))
        return self.final(token + self.scales[1](self.fc2(F.gelu(self.fc1(self.after(token))))))


@torch.no_grad()
def frozen_outputs(model: Any, data: Path, dataset: str) -> dict[str, Tensor]:
    """What reaches the last layer, and the features, with the splits one after another."""
    files = {f"{split}_file": str(data / dataset / f"{split}.parquet") for split in SPLITS if dataset != "digits"}
    tables, names = read_image_splits(ImageOptions(**files))
    tables = {split: tables[split].select(range(count)) for split, count in zip(SPLITS, ROWS[dataset], strict=True)}
    sizes = {"size": {"height": SIDE, "width": SIDE}, "do_center_crop": False}
    processor, (layer, before, _), parts = (
        AutoImageProcessor.from_pretrained(model.name_or_path, **sizes),
        last_layer(model),
        [],
    )
    seen: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
        for batch in (batch for rows in tables.values() for batch in rows.iter(BATCH)):
            pixels = pixel_values(processor, list(map(open_image, batch["image"], batch["input"])))
            resizes = {"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {}
            features, states = model(pixels, **resizes).last_hidden_state[:, 0].clone(), seen.pop()
            keys, values = (
                projection(before(states)).unflatten(2, (model.config.num_attention_heads, -1)).transpose(1, 2)
                for projection in (layer.attention.k_proj, layer.attention.v_proj)
            )
            torch.testing.assert_close(LastLayer(model)(states[:, 0], keys, values), features, atol=2e-3, rtol=1e-3)
            parts.append((states[:, 0].clone(), keys, values, features, F.adaptive_avg_pool2d(pixels, 32).flatten(1)))
    columns = (torch.cat(column).contiguous() for column in zip(*parts, strict=True))
    labels = torch.from_numpy(np.concatenate(list(encoded_labels(tables, names).values())))
    return dict(zip(("token", "keys", "values", "features", "pixels"), columns, strict=True)) | {"labels": labels}


class Arm(NamedTuple):
    trains: str  # "head" or "LoRA".
    optimiser: str
    start: str  # "new" or "probe".
    temperature: str  # Or "plain".
    rate: float


class Case:
    """One model on one set of images."""

    def __init__(self, model: Any, data: Path, dataset: str, folder: Path) -> None:
        self.model, self.folder, (self.num_train, self.num_validation, _) = model, folder, ROWS[dataset]
        if not (kept := folder / "frozen.safetensors").exists():
            folder.mkdir(parents=True, exist_ok=True)
            save_file(frozen_outputs(model, data, dataset), kept)
        self.rows = load_file(kept)
        features, labels, pixels = (self.rows[name][: self.num_train] for name in ("features", "labels", "pixels"))
        self.width, self.classes = features.shape[1], int(self.rows["labels"].max()) + 1
        self.probe = fit_logistic(features.numpy(), labels.numpy(), self.classes)
        self.temperatures = {name: float(name) for name in GRID} | {
            "sqrt": math.sqrt(self.width),
            "no_csg": analytic_temperature(self.width),
            "auto": analytic_temperature(
                self.width, num_classes=self.classes, csg=cumulative_spectral_gradient(pixels, labels)
            ),
        }

    def _head(self, arm: Arm) -> nn.Module:
        layer = nn.Linear(self.width, self.classes)
        if arm.start == "probe":
            layer.load_state_dict({name: torch.from_numpy(values) for name, values in vars(self.probe).items()})
        else:
            layer.load_state_dict({"weight": 0.002 * torch.randn_like(layer.weight), "bias": 0 * layer.bias})
        if arm.temperature == "plain":
            return layer
        head = NormalisedHead(layer, self.temperatures[arm.temperature], batch_norm=True)
        head.start_from(self.rows["features"][: self.num_train], keeps_logits=arm.start == "probe")
        return head

    def _trained(self, arm: Arm, seed: int) -> Tensor:
        """The logits of the validation and the test rows."""
        torch.manual_seed(seed)
        head, last = self._head(arm), LastLayer(self.model) if arm.trains == "LoRA" else nn.Identity()
        inputs = [self.rows[name] for name in (("token", "keys", "values") if arm.trains == "LoRA" else ("features",))]
        weights = [weight for weight in (*head.parameters(), *last.parameters()) if weight.requires_grad]
        optimiser = (
            torch.optim.AdamW(weights, arm.rate, weight_decay=0.05, fused=True)
            if arm.optimiser == "AdamW"
            else torch.optim.SGD(weights, arm.rate, momentum=0.9)
        )
        schedule = get_cosine_schedule_with_warmup(optimiser, STEPS // 20, STEPS)
        epochs = (torch.randperm(self.num_train).split(BATCH) for _ in itertools.count())
        for rows in itertools.islice(itertools.chain.from_iterable(epochs), STEPS):
            logits = head(last(*(values.index_select(0, rows) for values in inputs)))
            F.cross_entropy(logits, self.rows["labels"][rows]).backward()
            nn.utils.clip_grad_norm_(weights, 1.0)
            optimiser.step(), schedule.step(), optimiser.zero_grad()
        with torch.no_grad():
            return head.eval()(last(*(values[self.num_train :] for values in inputs)))

    def right(self, arm: Arm, seed: int, split: str) -> np.ndarray:
        if not (kept := self.folder / f"{' '.join(map(str, (*arm, seed)))}.npy").exists():
            np.save(kept, self._trained(arm, seed).numpy())
        right = np.load(kept).argmax(1) == self.rows["labels"][self.num_train :].numpy()
        return right[: self.num_validation] if split == "validation" else right[self.num_validation :]

    def tuned(self, arm: Arm) -> Arm:
        """At the rate, and for "grid" the temperature, of the best validation accuracy under the first seed."""
        temperatures = (*GRID, *FORMULAS) if arm.temperature == "grid" else (arm.temperature,)
        rates = (arm.rate,) if arm.rate else RATES[arm.optimiser]
        arms = [arm._replace(temperature=each, rate=rate) for each in temperatures for rate in rates]
        return max(arms, key=lambda each: self.right(each, SEEDS[0], "validation").mean())


@cache
def bootstrap(rows: int) -> Bootstrap:
    return Bootstrap(np.arange(rows))


def accuracies(cases: list[Case], arm: Arm, split: str) -> list[Estimate]:
    """For each seed, the mean over the cases. Two models on the same images are resampled together."""
    means = []
    for seed in SEEDS:
        rights = [case.right(case.tuned(arm), seed, split) for case in cases]
        draws = [bootstrap(len(right)).mean(right) for right in rights]
        means.append(Estimate.from_draws(np.mean(draws, 0)))
    return means


def comparison(cases: list[Case], plain: Arm, split: str) -> Iterator[str]:
    base = accuracies(cases, plain, split)
    yield f"{100 * np.mean([each.value for each in base]):.1f}"
    for temperature in ("1", *FORMULAS, "grid"):
        change = difference_over_seeds(accuracies(cases, plain._replace(temperature=temperature), split), base, 1)
        yield f"{100 * change.difference:+.1f} [{100 * change.low:+.1f}, {100 * change.high:+.1f}]"


def show_table(title: str, cases: list[Case], split: str = "test") -> None:
    print(f"\n### {title}\n\n| head | trains | optimiser, rate | plain | T = 1 | √M | `no_csg` | `auto` | best T |")
    print("| --- " * 9 + "|")
    for (start, is_tuned), trains, optimiser in itertools.product(
        (("probe", False), ("new", False), ("new", True)), ("head", "LoRA"), RATES
    ):
        plain = Arm(trains, optimiser, start, "plain", 0 if is_tuned else DEFAULT_RATE[optimiser])
        cells = (start, trains, f"{optimiser}, {'tuned' if is_tuned else 'default'}", *comparison(cases, plain, split))
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    flags, cases = parser.parse_args(), {}
    print("| case | T by `no_csg` | by `auto` | probe, validation | probe, test |\n" + "| --- " * 5 + "|")
    for (name, repository), dataset in itertools.product(MODELS.items(), ROWS):
        model = AutoModel.from_pretrained(repository).requires_grad_(False)
        case = cases[f"{name} on {dataset}"] = Case(model, flags.data, dataset, flags.folder / f"{name} {dataset}")
        right = case.probe.logits(case.rows["features"].numpy()).argmax(1) == case.rows["labels"].numpy()
        held_out = (100 * part.mean() for part in np.split(right[case.num_train :], [case.num_validation]))
        cells = (f"{value:.1f}" for value in (case.temperatures["no_csg"], case.temperatures["auto"], *held_out))
        print(f"| {name} on {dataset} | {' | '.join(cells)} |", flush=True)
    show_table("The mean of all cases, on validation data", list(cases.values()), "validation")
    show_table("The mean of all cases", list(cases.values()))
    for title, case in cases.items():
        show_table(title, [case])


if __name__ == "__main__":
    main()
