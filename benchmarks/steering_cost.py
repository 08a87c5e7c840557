"""The share of training time that steering ε takes, in one run of a recipe.

python benchmarks/steering_cost.py language-model --from_scratch --train_file train.txt --output_dir runs/cost
"""

import sys
import time
from collections import defaultdict
from typing import Any
from unittest.mock import patch

from hf_calib import cli
from hf_calib.trainer.stepper import Stepper
from hf_calib.trainer.trainer import CalibMixin

seconds: dict[str, float] = defaultdict(float)


def timed(owner: type, name: str) -> Any:
    method = getattr(owner, name)

    def timing(*args: Any, **kwargs: Any) -> Any:
        start = time.process_time()
        try:
            return method(*args, **kwargs)
        finally:
            seconds[name] += time.process_time() - start

    return patch.object(owner, name, timing)


if __name__ == "__main__":
    with timed(CalibMixin, "train"), timed(Stepper, "steer"):
        cli.main([*sys.argv[1:], "--eval_strategy", "no", "--save_strategy", "no"])
    print(
        f"Steering took {seconds['steer']:.1f} of {seconds['train']:.1f} s of training: "
        f"{seconds['steer'] / seconds['train']:.1%}"
    )
