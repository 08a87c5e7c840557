"""How fast 224 px images are ready for the device once decoded, and whether memory grows with their number.

python benchmarks/image_feed.py
"""

import tempfile
import time
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil
from measuring import hardware
from PIL import Image
from transformers import ViTImageProcessorPil

from hf_calib.data.images import ImageCollator, ProcessedImages
from hf_calib.tasks.image_data import labelled_images
from hf_calib.vision.augmentation import Augmentation, finished
from hf_calib.vision.pixels import PixelFormat

BATCH, BATCHES = 32, 30


def feed(photo: Path, count: int) -> None:
    stored, processor = [{"bytes": None, "path": str(photo)}] * count, ViTImageProcessorPil()
    before = psutil.Process().memory_info().rss
    rows = ProcessedImages(labelled_images(stored, ["a"] * count, [""] * count), np.zeros(count, int), processor, True)
    collate, speeds = ImageCollator(PixelFormat.of(processor), Augmentation(1 / 8, flip=True)), {}
    for name, then in (("ready for the device", dict), ("also augmented and normalised here", finished)):
        start = time.perf_counter()
        for numbers in np.random.default_rng(0).integers(count, size=(BATCHES, BATCH)):
            then(collate(rows.__getitems__(numbers.tolist())))
        speeds[name] = round(BATCH * BATCHES / (time.perf_counter() - start))
    print(f"{count:,} images: {speeds} a second, {(psutil.Process().memory_info().rss - before) >> 20} MiB more memory")


def main() -> None:
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        coarse = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize((500, 375)).save(photo := Path(folder, "photo.jpg"))
        for count in (2000, 20_000):  # The first are kept in memory, and the second decoded for each batch.
            (process := get_context("spawn").Process(target=feed, args=(photo, count))).start()
            process.join()


if __name__ == "__main__":
    main()
