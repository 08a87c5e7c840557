import numpy as np
import pytest
import torch
from scipy.stats import entropy
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

from hf_calib import analytic_temperature, cumulative_spectral_gradient
from hf_calib.losses.priors import confusion_prior, hierarchy_prior, similarity_prior
from hf_calib.vision.diagnostics import SHARES, linearity, margin_and_sensitivity
from hf_calib.vision.pixels import PixelFormat


def test_analytic_temperature(caplog):
    assert analytic_temperature(768, num_classes=10, csg=3.5) == pytest.approx(17.283, abs=1e-3)
    assert analytic_temperature(400) == pytest.approx(0.7239 * 20 - 4.706)
    assert analytic_temperature(10**7) == 512
    assert not caplog.text
    assert analytic_temperature(512, num_classes=10, csg=0.04) == 1
    assert "-1.09" in caplog.text


@pytest.mark.parametrize(("dimensions", "expected"), [(2, 1.425877204), (8, 0.093150441)])
def test_csg_of_the_digits(dimensions, expected):
    digits = load_digits()
    features = PCA(dimensions, svd_solver="full").fit_transform(digits.data / 16)
    assert cumulative_spectral_gradient(features, digits.target) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("dimensions", [768, 3072])
def test_csg_is_stable_in_many_dimensions_and_grows_with_overlap(dimensions):
    generator, labels = np.random.default_rng(0), np.arange(2000) % 5
    centres, noise = (
        generator.standard_normal((5, dimensions)) / dimensions**0.5,
        5 * generator.standard_normal((2000, dimensions)),
    )
    hard = [cumulative_spectral_gradient(20 * centres[labels] + noise, labels, seed=seed) for seed in range(3)]
    assert np.ptp(hard) < 0.1 * np.mean(hard)
    assert cumulative_spectral_gradient(100 * centres[labels] + noise, labels) < 0.1 * min(hard)


def test_priors_for_each_class():
    assert confusion_prior([[9, 3, 1], [0, 5, 0], [2, 0, 7]], 1)[[0, 1]].flatten().tolist() == pytest.approx(
        [0, 4 / 6, 2 / 6, 0.5, 0, 0.5]
    )
    paths = [["animal", "pet"], ["animal", "pet"], ["animal", "wild"], ["thing", "pet"]]
    assert hierarchy_prior(paths)[0].tolist() == pytest.approx([0, 4 / 7, 2 / 7, 1 / 7])
    assert similarity_prior([[2, 0], [1, 0], [0, 3]], 1)[0].tolist() == pytest.approx(
        [0, np.e / (np.e + 1), 1 / (np.e + 1)]
    )


def test_linearity():
    images, labels = torch.rand(9, 3, 1, 1).softmax(1), torch.tensor([0, 0, 1, 2, 1, 0, 2, 2, 1])
    models = {"teacher": lambda x: 20 * x.flatten(1), "student": lambda x: x.flatten(1).log()}
    figures, curves = linearity(models, [(images, labels)])
    x, other = images.flatten(1).double(), images.flatten(1).double().roll(1, 0)
    each = np.array(
        [
            entropy(
                share * (20 * x).softmax(1) + (1 - share) * (20 * other).softmax(1),
                (20 * (share * x + (1 - share) * other)).softmax(1),
                axis=1,
            )
            for share in SHARES
        ]
    )
    dominance = each[:, labels != labels.roll(1)].mean(1) / entropy([SHARES, 1 - SHARES])
    assert figures["student_nonlinearity"] == pytest.approx(0, abs=1e-9)
    assert figures["teacher_nonlinearity"] == pytest.approx(each.mean(), rel=1e-4)
    assert figures["linearity_gain"] == pytest.approx(each.mean(), rel=1e-4)
    assert curves["dominance_ratio"] == pytest.approx(dominance, rel=1e-3)
    assert figures["peak_dominance_ratio"] == pytest.approx(dominance[8:11].mean(), rel=1e-4)
    assert figures["teacher_student_agreement"] == 1


def test_margin_over_sensitivity_is_a_linear_models_distance_to_its_boundary():
    weight, pixels, form = torch.randn(2, 12), torch.rand(5, 3, 2, 2), PixelFormat((0.5,), (0.25,))
    found = margin_and_sensitivity(
        lambda x: x.flatten(1) @ weight.T, [(form.normalised(pixels), torch.zeros(5).long())], form
    )
    normal = weight[0] - weight[1]
    assert found["margin_over_sensitivity"] == pytest.approx(
        ((pixels - 0.5).flatten(1) @ normal / normal.norm()).mean().item(), rel=1e-4
    )
