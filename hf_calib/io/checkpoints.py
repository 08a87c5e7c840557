"""Checkpoint folders: which are whole, which run each belongs to, and how one is put in place and removed."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from hf_calib.errors import InputError
from hf_calib.io.atomic import flush, json_text, set_aside

PREFIX, STATE_NAME, IDENTITY_NAME = "checkpoint-", "trainer_state.json", "checkpoint.json"
# What the first release, which kept no list, wrote into a checkpoint.
_USUAL_FILES = (
    *("config.json", "generation_config.json", "model.safetensors", "adapter_config.json", "adapter_model.safetensors"),
    *("tokenizer.json", "tokenizer_config.json", "preprocessor_config.json", "README.md", "stream_position.json"),
    *("optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state.pth"),
    *("calibration/prior.safetensors", "calibration/head.safetensors", "calibration.json"),
)


@dataclass(frozen=True)
class Identity:
    """`serial` counts the checkpoints written in the folder, by any run. `data` is the training data's fingerprint."""

    run: str | None = None
    serial: int = 0
    data: dict[str, Any] | None = None
    classes: list[str] | None = None
    steering: dict[str, Any] | None = None
    files: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, checkpoint: Path) -> "Identity":
        path = checkpoint / IDENTITY_NAME
        if not path.is_file():
            return cls(files=list(_USUAL_FILES) if (checkpoint / "calibration.json").is_file() else [])
        try:
            return cls(**json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            raise InputError(f"{path} is damaged, or from a newer release. Upgrade, or move that folder.") from None

    def save(self, checkpoint: Path) -> None:
        files = sorted(path.relative_to(checkpoint).as_posix() for path in checkpoint.rglob("*") if path.is_file())
        (checkpoint / IDENTITY_NAME).write_text(json_text(asdict(replace(self, files=files))), encoding="utf-8")


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix(PREFIX))


def all_checkpoints(folder: str | Path) -> list[Path]:
    """In the order in which they were written, whole or not."""
    paths = [path for path in Path(folder).glob(f"{PREFIX}*") if path.name.removeprefix(PREFIX).isdigit()]
    return sorted(filter(Path.is_dir, paths), key=lambda path: (Identity.of(path).serial, step_of(path)))


def whole_checkpoints(folder: str | Path) -> list[Path]:
    """The stock trainer writes its state last, so that marks a whole one of its checkpoints too."""
    return [path for path in all_checkpoints(folder) if (path / STATE_NAME).is_file()]


def checkpoint_to_resume(request: object, folder: str | Path) -> Path:
    """`True` asks for the one that was written last, which belongs to the latest run."""
    whole = whole_checkpoints(folder)
    if request is True:
        if not whole:
            raise InputError(f"{folder} holds no whole checkpoint to resume from. Start the run afresh.")
        return whole[-1]
    if not Path(str(request), STATE_NAME).is_file():
        advice = f"The last whole one is {whole[-1]}." if whole else f"It would hold a {STATE_NAME}."
        raise InputError(f"{request} is not a whole checkpoint. {advice}")
    return Path(str(request))


def put_in_place(written: Path, final: Path, updates: bool) -> None:
    """With `updates`, `final` holds the same step of the same run, and stays whole throughout."""
    flush(written)
    if updates and final.exists():
        for path in [path for path in written.rglob("*") if path.is_file()]:
            target = final / path.relative_to(written)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)
        return
    remove(final)
    if final.exists():
        set_aside(final)
    written.rename(final)


def remove(checkpoint: Path) -> None:
    """Delete what we wrote into it, and leave anything else. It stops being whole first, and ours last."""
    files = [Path(name) for name in Identity.of(checkpoint).files]
    files = [name for name in files if not name.anchor and ".." not in name.parts]
    if not files or checkpoint.is_symlink():
        return
    for name in (Path(STATE_NAME), *files, Path(IDENTITY_NAME)):
        (checkpoint / name).unlink(missing_ok=True)
    for folder in sorted({parent for name in files for parent in name.parents}, reverse=True):
        with suppress(OSError):
            (checkpoint / folder).rmdir()
