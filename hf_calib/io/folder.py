"""A run's folder on disk: its checkpoints, its lock, and the list of its files, which `docs/formats.md` describes."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from hf_calib.errors import InputError, StorageError
from hf_calib.io.atomic import flush, is_our_page, json_text, set_aside, write_text
from hf_calib.types import Json

PREFIX, STATE_NAME, IDENTITY_NAME = "checkpoint-", "trainer_state.json", "checkpoint.json"
# What the first release, which kept no list, wrote into a checkpoint.
_USUAL_FILES = (
    *("config.json", "generation_config.json", "model.safetensors", "adapter_config.json", "adapter_model.safetensors"),
    *("tokenizer.json", "tokenizer_config.json", "preprocessor_config.json", "README.md", "stream_position.json"),
    *("optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state.pth"),
    *("calibration/prior.safetensors", "calibration/head.safetensors", "calibration.json"),
)
# The model and what describes it are pushed. Results hold the user's data, and stay local.
Role = Literal["model", "description", "result"]

LIST_NAME, STAGING_NAME = "run_files.json", "_saving"
RECORD_NAME, RESULTS_NAME, REPORT_NAME, CARD_NAME = "calibration.json", "all_results.json", "report.html", "README.md"
SECOND_CARD_NAME = "model_card.md"  # Where the card goes if the README is someone else's.
SUSPECTS_NAME, FINGERPRINTS_NAME = "suspect_labels.csv", "training_fingerprints.parquet"
UNFINISHED_NAME = "_unfinished"  # It is there from when a run saves its model until its results are whole.
_LOCK_NAME, _READY_NAME = ".hf_calib.lock", "_ready.json"
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "adapter_config.json", "adapter_model.safetensors")
EXAMPLES_NAME = "examples.png"
USUAL_NAMES: dict[Role, tuple[str, ...]] = {
    "model": (
        *_WEIGHTS,
        *(RECORD_NAME, "config.json", "generation_config.json"),
        *("calibration/prior.safetensors", "calibration/familiarity.safetensors"),
        *("tokenizer.json", "tokenizer_config.json", "preprocessor_config.json"),
    ),
    "description": (CARD_NAME, "reliability.png", RESULTS_NAME, "robustness.json"),
    "result": (
        *(REPORT_NAME, SUSPECTS_NAME, FINGERPRINTS_NAME, "trainer_state.json"),
        *(f"{split}_predictions.parquet" for split in ("reserved", "validation", "test")),
        *(
            f"{split}_{outputs}.txt"
            for split in ("reserved", "validation", "test")
            for outputs in ("translations", "summaries", "transcripts")
        ),
    ),
}
_USUAL_ROLES: dict[str, Role] = {SECOND_CARD_NAME: "description"}
_USUAL_ROLES |= {name: role for role, names in USUAL_NAMES.items() for name in names}
_held: set[tuple[int, Path]] = set()


@dataclass(frozen=True)
class CheckpointMetadata:
    """`serial` counts the checkpoints written in the folder, by any run. `data` is the training data's fingerprint."""

    run: str | None = None
    serial: int = 0
    data: Json | None = None
    classes: list[str] | None = None
    steering: Json | None = None
    files: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, checkpoint: Path) -> "CheckpointMetadata":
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
    return sorted(filter(Path.is_dir, paths), key=lambda path: (CheckpointMetadata.of(path).serial, step_of(path)))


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
    files = [Path(name) for name in CheckpointMetadata.of(checkpoint).files]
    files = [name for name in files if not name.anchor and ".." not in name.parts]
    if not files or checkpoint.is_symlink():
        return
    for name in (Path(STATE_NAME), *files, Path(IDENTITY_NAME)):
        (checkpoint / name).unlink(missing_ok=True)
    for folder in sorted({parent for name in files for parent in name.parents}, reverse=True):
        with suppress(OSError):
            (checkpoint / folder).rmdir()


class RunFolder:
    """Everything that changes a run's folder goes through here."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.staging = self.path / STAGING_NAME

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out. The system frees the lock of one that is killed."""
        key = (os.getpid(), self.path.resolve())
        if key in _held:
            yield
            return
        lock = FileLock(self.path / _LOCK_NAME, timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"Another run is using {self.path}. Wait for it, or choose another folder.") from None
        except OSError as error:
            raise InputError(f"Cannot write in {self.path}: {error.strerror}. Choose another folder.") from None
        _held.add(key)
        try:
            self._finish_publishing()
            yield
        finally:
            _held.discard(key)
            with suppress(OSError):
                (self.path / _LOCK_NAME).unlink()
            lock.release()

    def recover(self) -> None:
        """Complete a save that was killed after its last byte was written, while its files were being moved in."""
        if (self.staging / _READY_NAME).exists():
            with self.locked():
                pass

    def files(self, *roles: Role) -> list[str]:
        """The names of the run's own files that have one of the roles."""
        listed = self._listed()
        return [name for name in listed if listed[name]["role"] in roles and (self.path / name).is_file()]

    def is_empty(self) -> bool:
        return all(path.name == _LOCK_NAME for path in self.path.iterdir())

    def is_foreign(self, name: str) -> bool:
        """Whether something of this name is there that the run did not write. A card that was edited counts."""
        path = self.path / name
        if not path.exists() or (name == REPORT_NAME and path.is_file() and is_our_page(path)):
            return False
        entry = self._listed().get(name)
        return entry is None or ("sha256" in entry and entry["sha256"] != _digest(path))

    def refuse_foreign(self, names: Iterable[str]) -> None:
        if foreign := [name for name in names if self.is_foreign(name)]:
            raise InputError(
                f"{self.path} holds {', '.join(foreign)}, which hf_calib did not write, or which was edited since, "
                "and which would be written over. Move it away, or choose another folder."
            )

    def claim(self, role: Role, *names: str) -> None:
        """Add files to the list that were written straight into the folder."""
        self._write_list(self._listed() | {name: _entry(role, self.path / name) for name in names})

    def remove(self, names: Iterable[str]) -> None:
        listed = self._listed()
        removed = [name for name in names if name in listed and not self.is_foreign(name)]
        for name in removed:
            (self.path / name).unlink(missing_ok=True)
        if removed:
            self._write_list({name: entry for name, entry in listed.items() if name not in removed})

    @contextmanager
    def saving(self, role: Role, what: str, replaces: Iterable[str] = ()) -> Iterator[Path]:
        """Yields a folder to write in, whose files then move into the run's, all or none.

        Earlier files of the run that are among `replaces`, and are not written again, go.
        """
        with self.locked(), self.explaining_failure(what):
            self.clear_staging()
            yield self.staging
            self._publish(role, replaces)

    def write(self, role: Role, name: str, text: str) -> None:
        with self.saving(role, name) as staging:
            (staging / name).write_text(text, encoding="utf-8")

    def clear_staging(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)
        self.staging.mkdir(parents=True, exist_ok=True)  # Another rank's `save_pretrained` may make it too.

    def _publish(self, role: Role, replaces: Iterable[str]) -> None:
        flush(self.staging)
        staged = {
            path.relative_to(self.staging).as_posix(): _entry(_USUAL_ROLES.get(path.name, role), path)
            for path in self.staging.rglob("*")
            if path.is_file()
        }
        replaces = [name for name in replaces if not self.is_foreign(name)]
        stale = [name for name in {*replaces} & {*self.files("model", "description", "result")} if name not in staged]
        kept = {name: entry for name, entry in self._listed().items() if name not in stale}
        write_text(self.staging / _READY_NAME, json_text({"staged": staged, "stale": stale, "files": kept | staged}))
        self._finish_publishing()

    def _finish_publishing(self) -> None:
        """It can be repeated after a kill at any point."""
        if not (self.staging / _READY_NAME).exists():
            return
        move = json.loads((self.staging / _READY_NAME).read_bytes())
        for name in move["stale"]:
            (self.path / name).unlink(missing_ok=True)
        if move["staged"].keys() & {"model.safetensors", "model.safetensors.index.json"}:
            # Weights of another form would be loaded in place of the new ones, or together with them.
            for name in _WEIGHTS:
                if name not in move["files"] and (self.path / name).exists():
                    set_aside(self.path / name)
        for name in sorted(move["staged"], key=RESULTS_NAME.__eq__):  # It marks the run as finished.
            if (self.staging / name).exists():
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                (self.staging / name).replace(self.path / name)
        self._write_list(move["files"])
        shutil.rmtree(self.staging)

    @contextmanager
    def explaining_failure(self, what: str) -> Iterator[None]:
        """Explain a staged write that the disk refuses, and give the space back."""
        try:
            yield
        except Exception as error:
            if not (self.staging / _READY_NAME).exists():
                shutil.rmtree(self.staging, ignore_errors=True)
            # safetensors, tokenizers and torch.save each report a failed write as an error of their own.
            signs = ("os error", "file write failed", "unexpected pos", "iostream error")
            if not isinstance(error, OSError) and not any(sign in str(error) for sign in signs):
                raise
            whole = whole_checkpoints(self.path)
            advice = f"{whole[-1]} is still whole: resume from it" if whole else "Nothing earlier was touched. Go on"
            raise StorageError(
                f"Could not write {what} in {self.path}; the disk may be full ({str(error).splitlines()[0]}). "
                f"{advice} once there is space."
            ) from error

    def _listed(self) -> dict[str, dict[str, str]]:
        path = self.path / LIST_NAME
        if not path.exists():
            return self._of_a_run_without_a_list()
        try:
            listed = dict(json.loads(path.read_bytes())["files"])
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged. Delete it: only a run's usual files then count as its own.") from None
        # A folder may come from anyone, and its list must not reach outside it.
        return {name: entry for name, entry in listed.items() if not Path(name).anchor and ".." not in Path(name).parts}

    def _of_a_run_without_a_list(self) -> dict[str, dict[str, str]]:
        """The first release kept none. Only its exact names count, and only beside its record or its report."""
        report, card = self.path / REPORT_NAME, self.path / CARD_NAME
        has_report = report.is_file() and is_our_page(report)
        if not (self.path / RECORD_NAME).is_file():
            return {RESULTS_NAME: {"role": "description"}} if has_report else {}
        listed = {
            name: {"role": role}
            for role, names in USUAL_NAMES.items()
            for name in names
            if not name.endswith(("_summaries.txt", "_transcripts.txt", SUSPECTS_NAME, FINGERPRINTS_NAME))
        }
        if (index := self.path / "model.safetensors.index.json").is_file():
            shards = json.loads(index.read_bytes())["weight_map"].values()
            listed |= {Path(name).name: {"role": "model"} for name in shards}
        if not has_report:
            del listed[REPORT_NAME]
        if not (card.is_file() and b" with `hf_calib`" in card.read_bytes()):
            del listed[CARD_NAME]
        return {name: dict(entry) for name, entry in listed.items() if (self.path / name).is_file()}

    def _write_list(self, files: dict[str, dict[str, str]]) -> None:
        write_text(self.path / LIST_NAME, json_text({"format_version": 1, "files": dict(sorted(files.items()))}))


def _entry(role: Role, path: Path) -> dict[str, str]:
    return {"role": role, "sha256": _digest(path)} if path.name == CARD_NAME else {"role": role}


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
