"""Logistic regression: as a cheap baseline, as the start of a new head, and to judge a dataset's own labels."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import log_expit, log_softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_union
from sklearn.svm import LinearSVC

# scikit-learn's C, for rows of unit length on average. They are tried in order, until the validation NLL rises.
_STRENGTHS, _USUAL_STRENGTH = (1.0, 10.0, 100.0, 1000.0), 100.0
_FEWEST_TO_HOLD_OUT = 250
_NEVER_SEEN = -15.0  # The logit of a class without training rows.
FOLDS = 5

Matrix = Any  # A NumPy array, or a sparse one of SciPy's.
_MOST_TERMS = 100_000


@dataclass(frozen=True)
class Logistic:
    """`weight` is `[classes, features]`, as in a linear layer."""

    weight: np.ndarray
    bias: np.ndarray

    def logits(self, features: Matrix) -> np.ndarray:
        return np.asarray(features @ self.weight.T) + self.bias

    def nll(self, features: Matrix, labels: np.ndarray) -> float:
        logits = self.logits(features)
        if labels.ndim == 2:
            return float(-log_expit(np.where(labels > 0, logits, -logits)).mean())
        return float(-log_softmax(logits, axis=1)[np.arange(len(labels)), labels].mean())


def fit_logistic(
    features: Matrix, labels: np.ndarray, num_classes: int, validation: tuple[Matrix, np.ndarray] | None = None
) -> Logistic:
    """`labels` has a class for each row, or a 0 or 1 for each row and label. Sparse features are taken as scaled."""
    centre, scale, scaled = np.zeros(features.shape[1]), 1.0, features
    if not sparse.issparse(features):
        centre = features.mean(0)
        scale = float(np.sqrt(features.var(0).sum())) or 1.0
        scaled = (features - centre) / scale

    rows = np.arange(len(labels))

    def fitted(strength: float, own: np.ndarray) -> Logistic:
        if labels.ndim == 1:
            weight, bias = _of_classes(scaled[own], labels[own], num_classes, strength)
        else:
            pairs = [_of_classes(scaled[own], column.astype(int), 2, strength) for column in labels[own].T]
            weight, bias = (np.array([pair[part][1] - pair[part][0] for pair in pairs]) for part in (0, 1))
        return Logistic(weight / scale, bias - weight @ centre / scale)

    if validation is None and len(labels) < _FEWEST_TO_HOLD_OUT:
        return fitted(_USUAL_STRENGTH, rows)
    # Without validation data, a fifth of the rows stands in for it, and the best strength is then fitted on all.
    is_held = (np.random.default_rng(0).permutation(len(labels)) % 5 == 0) & (validation is None)
    judges = validation or (features[rows[is_held]], labels[is_held])
    best, chosen = fitted(_STRENGTHS[0], rows[~is_held]), _STRENGTHS[0]
    for strength in _STRENGTHS[1:]:
        candidate = fitted(strength, rows[~is_held])
        if candidate.nll(*judges) >= best.nll(*judges):
            break
        best, chosen = candidate, strength
    return fitted(chosen, rows) if is_held.any() else best


def _of_classes(
    features: Matrix, labels: np.ndarray, num_classes: int, strength: float
) -> tuple[np.ndarray, np.ndarray]:
    weight, bias, seen = (
        np.zeros((num_classes, features.shape[1])),
        np.full(num_classes, _NEVER_SEEN),
        np.unique(labels),
    )
    if len(seen) == 1:
        bias[seen] = 0
        return weight, bias
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        model = LogisticRegression(C=strength, max_iter=200).fit(features, labels)
    # For two classes, scikit-learn gives the log-odds alone.
    halves = np.array([-0.5, 0.5]) if len(seen) == 2 else np.ones(len(seen))
    weight[seen], bias[seen] = halves[:, None] * model.coef_, halves * model.intercept_
    return weight, bias


def text_features(texts: Sequence[str]) -> Matrix:
    """TF-IDF of words, of pairs of words, and of runs of letters."""
    shared = {"sublinear_tf": True, "max_features": _MOST_TERMS}
    words = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]", **shared)
    return make_union(words, TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), **shared)).fit_transform(texts)


def dense_features(values: np.ndarray) -> np.ndarray:
    """Centred, and as long on average as a row of `text_features`."""
    centred = values - values.mean(0)
    return centred / (np.sqrt(centred.var(0).sum() / 2) or 1)


def held_out_scores(features: Matrix, labels: np.ndarray, num_classes: int) -> np.ndarray:
    """Of a support vector machine, which takes a fraction of the time of logistic regression on many classes."""
    shuffled = np.random.default_rng(0).permutation(len(labels))
    # Dealt out class by class, so that each fold has its share of each.
    fold_of = np.argsort(shuffled[np.argsort(labels[shuffled], kind="stable")]) % FOLDS
    scores = np.zeros((len(labels), num_classes))
    for held in (fold_of == fold for fold in range(FOLDS)):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = LinearSVC(C=0.2, random_state=0).fit(features[~held], labels[~held])
        own = model.decision_function(features[held])
        own = np.column_stack([-own, own]) if own.ndim == 1 else own
        scores[held] = own.min()  # For a class whose only row is in this fold.
        scores[np.ix_(held, model.classes_)] = own
    return scores
