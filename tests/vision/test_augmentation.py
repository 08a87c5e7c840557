import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance
from transformers import MobileViTImageProcessorPil, ViTConfig, ViTModel

from hf_calib.data import images
from hf_calib.modeling.resolution import whole_image_processor
from hf_calib.tasks.image_data import read_images
from hf_calib.vision.augmentation import Augmentation, augmented
from hf_calib.vision.initialisation import start_mimetic
from hf_calib.vision.invariance import harmless_changes
from tests import tiny
from tests.image_models import wide_picture, write_pictures


def test_a_shift_and_a_flip_are_a_crop_out_of_mirrored_padding():
    pixels = torch.rand(20, 3, 16, 24)
    changed = augmented(pixels, **Augmentation(1 / 8, flip=True).draw(20, 16, 24)).numpy()
    found = set()
    for image, result in zip(pixels.numpy(), changed, strict=True):
        padded = np.pad(image, [(0, 0), (2, 2), (2, 2)], "reflect")
        crops = {
            (y, x, step): padded[:, y : y + 16, x : x + 24][..., ::step]
            for y in range(5)
            for x in range(5)
            for step in (1, -1)
        }
        (own,) = (key for key, crop in crops.items() if np.allclose(crop, result, atol=1e-4))
        found.add(own)
    assert len(found) > 10


def test_brightness_is_pillows():
    image = wide_picture("red", 0)
    found = augmented(
        torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 255, colour=torch.tensor([[1.3, 1, 1]])
    )
    np.testing.assert_allclose(255 * found[0].permute(1, 2, 0), ImageEnhance.Brightness(image).enhance(1.3), atol=1.01)


@pytest.mark.parametrize("has_sides", [False, True])
def test_a_flip_is_harmless_unless_two_classes_mirror_each_other(has_sides):
    labels, pixels = np.arange(600) % 6, 100 * torch.rand(600, 3, 12, 12)
    for image, label in zip(pixels, labels, strict=True):
        is_sided = has_sides and label < 2
        image[:, 0 if is_sided else 2 * label, slice(6 * label, 6 * label + 6) if is_sided else slice(None)] += 150
    assert ("flip" in harmless_changes(pixels, labels)) != has_sides
    assert harmless_changes(pixels, np.random.default_rng(0).permutation(labels)) == set()


def test_a_new_vit_looks_nearby():
    config = ViTConfig(image_size=32, patch_size=4, hidden_size=96, num_hidden_layers=1, num_attention_heads=4)
    config._attn_implementation = "eager"
    start_mimetic(vit := ViTModel(config))
    attention = vit(0.3 * torch.randn(4, 3, 32, 32), output_attentions=True).attentions[0].mean((0, 1))[1:, 1:]
    places = torch.cartesian_prod(torch.arange(8.0), torch.arange(8.0))
    distances = torch.cdist(places, places)
    assert attention[distances == 1].mean() > 1.5 * attention[distances > 4].mean()


def test_a_processor_that_reorders_the_channels_still_does_without_its_crop():
    processor = whole_image_processor(MobileViTImageProcessorPil(), 32)
    values = images.pixel_values(processor, [wide_picture("red", 0)])[0]
    assert values.shape == (3, 32, 32) and values[2, :, :6].mean() > 3 * values[0, :, :6].mean()


@pytest.mark.parametrize("room", [0, 1 << 30])
def test_kept_and_streamed_images_are_the_processors(tmp_path, monkeypatch, room):
    monkeypatch.setattr(images, "_MOST_CACHED_BYTES", room)
    rows, processor = read_images(write_pictures(tmp_path, range(2)), [])[0], tiny.image_processor(20, (0.1, 0.2, 0.3))
    found = images.ProcessedImages(rows, np.zeros(6), processor, training=False).__getitems__([4, 1])
    expected = images.pixel_values(processor, [Image.open(rows[number]["image"]["path"]) for number in (4, 1)])
    torch.testing.assert_close(torch.stack([row["pixel_values"] for row in found]), expected)
