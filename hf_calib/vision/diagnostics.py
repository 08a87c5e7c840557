"""How a classifier behaves near and between images."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from hf_calib.errors import InputError
from hf_calib.losses.smoothing import divergence, margins
from hf_calib.types import Json
from hf_calib.vision.pixels import PixelFormat, mixed

Classifier = Callable[[Tensor], Tensor]
SHARES = np.arange(1, 20) / 20
_PEAK = (0.45, 0.55)


def margin_and_sensitivity(
    classifier: Classifier, batches: Iterable[tuple[Tensor, Tensor]], form: PixelFormat
) -> dict[str, float]:
    """Means of the true label's margin and of the length of its gradient in pixels of [0, 1], and the ratio of the two.

    The ratio estimates how far an image may move before the decision changes. It is no certificate.
    """
    found = []
    for images, labels in batches:
        with torch.enable_grad():
            images = images.detach().requires_grad_()
            margin = margins(classifier(images).float()).gather(1, labels[:, None])[:, 0]
            gradient = form.in_model_units(torch.autograd.grad(margin.sum(), images)[0])
        found.append(torch.stack([margin.detach(), gradient.flatten(1).norm(dim=1)], dim=1))
    margin, sensitivity = torch.cat(found).cpu().double().mean(0)
    return {
        "margin": float(margin),
        "sensitivity": float(sensitivity),
        "margin_over_sensitivity": float(margin / sensitivity),
    }


@torch.no_grad()
def linearity(
    classifiers: Mapping[str, Classifier], batches: Iterable[tuple[Tensor, Tensor]]
) -> tuple[dict[str, float], Json]:
    """Headline figures and their curves over λ, for a "teacher" and, if there is one, a "student".

    Each image is mixed with the next in its batch, so give shuffled batches. Non-linearity is
    `KL(λ·p(x_i) + (1−λ)·p(x_j) ‖ p(x̃))`. The dominance ratio is the teacher's, over pairs of different classes,
    divided by the binary entropy of λ: above 1, its confusion outweighs the labels' own ambiguity.
    """
    losses: dict[str, list[Tensor]] = {name: [] for name in classifiers}
    differ, agree = [], []
    for images, labels in (batch for batch in batches if len(batch[1]) > 1):
        partners, predicted = torch.arange(len(images)).roll(1), []
        for name, classify in classifiers.items():
            probs, rows = classify(images).cpu().double().softmax(-1), []
            for share in torch.from_numpy(SHARES):
                between = classify(mixed(images, partners, share)).cpu().double().log_softmax(-1)
                rows.append(divergence(mixed(probs, partners, share).log(), between))
            losses[name].append(torch.stack(rows, dim=1))
            predicted.append(probs.argmax(1))
        differ.append(labels.cpu() != labels.cpu()[partners])
        agree.append(predicted[0] == predicted[-1])
    if not differ or not torch.cat(differ).any():
        raise InputError("The diagnostics need images of at least two classes. Give more validation or test rows.")
    curves = {f"{name}_nonlinearity": torch.cat(parts).mean(0).numpy() for name, parts in losses.items()}
    if "student" in classifiers:
        curves["linearity_gain"] = curves["teacher_nonlinearity"] - curves["student_nonlinearity"]
    figures = {name: float(curve.mean()) for name, curve in curves.items()}
    entropy = -SHARES * np.log(SHARES) - (1 - SHARES) * np.log1p(-SHARES)
    curves["dominance_ratio"] = torch.cat(losses["teacher"])[torch.cat(differ)].mean(0).numpy() / entropy
    figures["peak_dominance_ratio"] = float(
        curves["dominance_ratio"][(_PEAK[0] <= SHARES) & (_PEAK[1] >= SHARES)].mean()
    )
    if "student" in classifiers:
        figures["teacher_student_agreement"] = float(torch.cat(agree).double().mean())
    return figures, {"lambda": SHARES, **curves}
