import os
from pathlib import Path

import pytest
import torch

# The suite runs one worker a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("HF_CALIB_DATA")
    if not folder:
        pytest.skip("HF_CALIB_DATA does not name the folder of real data")
    return Path(folder).resolve()
