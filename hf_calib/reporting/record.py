"""`calibration.json` and the prior beside it. `docs/formats.md` describes both."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from hf_calib.errors import InputError

RECORD_NAME = "calibration.json"
PRIOR_NAME = "calibration/prior.safetensors"  # In a subfolder: some servers load every such file beside the weights.
FORMAT_VERSION = 1
_TEMPERATURES = ("head_temperature", "distill_temperature", "temperature")


@dataclass
class Record:
    """How a saved model was trained, and the temperatures that belong to it."""

    objective: dict[str, Any]
    prior: Tensor | None = None
    temperatures: dict[str, float | None] = field(default_factory=lambda: dict.fromkeys(_TEMPERATURES))
    threshold: float | None = None

    def save(self, folder: str | Path) -> None:
        prior_path = Path(folder, PRIOR_NAME)
        if self.prior is None:
            prior_path.unlink(missing_ok=True)
        else:
            prior_path.parent.mkdir(exist_ok=True)
            save_file({"prior": self.prior.contiguous()}, prior_path)
        content = {
            "format_version": FORMAT_VERSION,
            "objective": self.objective,
            "prior_file": None if self.prior is None else PRIOR_NAME,
            "temperatures": self.temperatures,
            "threshold": self.threshold,
        }
        Path(folder, RECORD_NAME).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: str | Path) -> "Record":
        path = Path(folder, RECORD_NAME)
        try:
            content = json.loads(path.read_bytes())
            version = content["format_version"]
            if version <= FORMAT_VERSION:
                prior = load_file(Path(folder, content["prior_file"]))["prior"] if content["prior_file"] else None
                return cls(dict(content["objective"]), prior, dict(content["temperatures"]), content.get("threshold"))
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            raise InputError(f"{path} or its prior cannot be read ({error!r}). Restore it from the run.") from None
        raise InputError(
            f"{path} has format_version {version}, which is newer than the {FORMAT_VERSION} that this release reads. "
            "Upgrade hf_calib."
        )
