"""Reference values from plain PyTorch in float64. Nothing here imports the library."""

import numpy as np
import torch
import torch.nn.functional as F


def dense_loss(logits, labels, smoothing, prior=None):
    """Mean cross-entropy against the explicit smoothed target."""
    classes = logits.shape[-1]
    real = labels != -100
    prior = torch.ones(classes) if prior is None else prior
    prior = prior.double().to(logits.device)
    target = (1 - smoothing) * F.one_hot(labels[real], classes).double() + smoothing * prior / prior.sum()
    return F.cross_entropy(logits[real].double(), target)


def hard_label_metrics(logits, labels, bins=15):
    real = labels != -100
    probs, labels = logits[real].double().softmax(-1), labels[real]
    confidence, predicted = probs.max(-1)
    correct = (predicted == labels).double()
    ece = 0.0
    for low in range(bins):
        inside = (confidence > low / bins) & (confidence <= (low + 1) / bins)
        ece += float((correct[inside] - confidence[inside]).sum().abs()) / len(labels)
    nll = F.nll_loss(probs.log(), labels)
    return {
        "nll": float(nll),
        "perplexity": float(nll.exp()),
        "accuracy": float(correct.mean()),
        "confidence": float(confidence.mean()),
        "ece": ece,
        "brier": float((probs - F.one_hot(labels, probs.shape[-1])).square().sum(-1).mean()),
        "entropy": float(torch.special.entr(probs).sum(-1).mean()),
        "tokens": len(labels),
    }


def simulated(generator, rows, classes, temperature):
    """Logits that are calibrated once divided by `temperature`, and their labels."""
    logits = 2 * generator.standard_normal((rows, classes))
    return temperature * logits, (logits + generator.gumbel(size=logits.shape)).argmax(1)


def binned_gaps(confidence, hits, right_edges=None):
    """The share of the rows in each filled bin, and its accuracy less its confidence."""
    right_edges = np.arange(1, 16) / 15 if right_edges is None else right_edges
    bins = [
        (confidence > low) & (confidence <= high) for low, high in zip([-1, *right_edges], right_edges, strict=False)
    ]
    return np.array(
        [[inside.mean(), hits[inside].mean() - confidence[inside].mean()] for inside in bins if inside.any()]
    ).T


def two_way_divergence(one, other, labels):
    """R-Drop's term from the logits of two passes: its mean over the real labels."""
    log_p, log_q = (each.double()[labels != -100].log_softmax(-1) for each in (one, other))
    pairs = ((log_p, log_q), (log_q, log_p))
    return sum(F.kl_div(*pair, log_target=True, reduction="batchmean") for pair in pairs) / 2
