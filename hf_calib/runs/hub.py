"""Uploads to the Hub: only files that were named, with no local path in them, and errors that say what to do."""

import json
import logging
import os
import shlex
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token, hf_hub_download, metadata_load
from huggingface_hub.errors import HfHubHTTPError, RevisionNotFoundError

from hf_calib.calibration.record import FAMILIARITY_NAME, PRIOR_NAME, Record
from hf_calib.errors import InputError, StorageError
from hf_calib.io.atomic import json_text
from hf_calib.io.folder import (
    CARD_NAME,
    IDENTITY_NAME,
    RECORD_NAME,
    SECOND_CARD_NAME,
    STATE_NAME,
    USUAL_NAMES,
    CheckpointMetadata,
    RunFolder,
)
from hf_calib.types import Json

logger = logging.getLogger(__name__)

_ONLY_FOR_RESUMING = (
    *("optimizer*", "scheduler*", "scaler*", "rng_state*", "*_fsdp*", "global_step*"),
    *("stream_position.json", "calibration/head.safetensors", STATE_NAME),
)
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors")
_WHOLE_MODEL = ("config.json", "model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
_PATH_KEYS = ("name_or_path", "_path", "_file", "_dir", "best_model_checkpoint")


@cache
def licence_of(repository: str) -> str | None:
    """As its card gives it. None where the card cannot be had, as when offline."""
    try:
        licence = (metadata_load(hf_hub_download(repository, CARD_NAME)) or {}).get("license")
    except Exception:  # No run may fail over this.
        return None
    return licence if isinstance(licence, str) else None


@dataclass
class Uploads:
    token: str | None = field(default=None, repr=False)
    revision: str | None = None

    def __post_init__(self) -> None:
        self._api = HfApi(library_name="hf_calib")
        self._pending: list[Future] = []

    def create_repository(self, name: str, token: str | None, private: bool | None) -> str:
        token = token or self.token
        remedy = "Run `hf auth login`, or set HF_TOKEN, with a token that may write there; or turn push_to_hub off."
        if not (token or get_token()):
            raise InputError(f"Pushing to {name} needs a Hugging Face token, and none was found. {remedy}")
        try:
            repository = self._api.create_repo(name, token=token, private=private, exist_ok=True).repo_id
            self._check_write_access(repository, token)
            is_exposed = private and not self._api.model_info(repository, token=token).private
        except Exception as error:
            if _is_refusal(error):
                raise InputError(f"The Hub refused the token for {name}. {remedy}") from None
            raise InputError(
                f"Could not create {name} on the Hub ({_gist(error)}). Check hub_model_id and the connection."
            ) from error
        if is_exposed:
            raise InputError(
                f"{repository} exists and is public, and a private upload was asked for. Nothing was uploaded. Make "
                "it private in its settings on the Hub, or choose another hub_model_id."
            )
        return repository

    def _check_write_access(self, repository: str, token: str | None) -> None:
        # Any token may "create" a public repository that exists already. A mirror may lack this call.
        try:
            self._api.auth_check(repository, token=token, write=True)
        except HfHubHTTPError as error:
            if _is_refusal(error):
                raise

    @property
    def busy(self) -> bool:
        return not all(job.done() for job in self._pending)

    def wait(self) -> None:
        for job in self._pending:
            job.exception()

    def push_checkpoint(self, repository: str, checkpoint: Path, strategy: str, step: int) -> None:
        """In the background. A failure is only a warning, since the next push makes up for it."""
        names = [name for name in CheckpointMetadata.of(checkpoint).files if name != PRIOR_NAME]
        of_model = [name for name in names if not any(fnmatch(name, pattern) for pattern in _ONLY_FOR_RESUMING)]
        uploads = [{name: checkpoint / name for name in of_model}]
        if strategy != "every_save":
            folder = "last-checkpoint" if strategy == "checkpoint" else checkpoint.name
            uploads.append({f"{folder}/{name}": checkpoint / name for name in (*names, IDENTITY_NAME)})

        def warn_of_failure(job: Future) -> None:
            if error := job.exception():
                logger.warning(f"Could not push {checkpoint.name} ({_gist(error)}). It is whole on disk.")

        for files in uploads:
            job = self._api.run_as_future(self._commit, repository, files, f"Training in progress, step {step}")
            job.add_done_callback(warn_of_failure)
            self._pending.append(job)

    def push_run(
        self,
        repository: str,
        path: Path,
        message: str | None,
        blocking: bool = True,
        include_prior: bool = False,
        **options: Any,
    ) -> Any:
        """The model and its description, by the run's own list. The prior goes only where it is asked for."""
        own = RunFolder(path).files("model", "description")
        include_prior = include_prior or bool(Record.load(path).task.get("desmooth"))
        files = {name: path / name for name in own if include_prior or name != PRIOR_NAME}
        if SECOND_CARD_NAME in files:
            files[CARD_NAME] = files.pop(SECOND_CARD_NAME)
        if left_out := [name for name in USUAL_NAMES["model"] if name not in own and (path / name).exists()]:
            logger.warning(
                f"{', '.join(left_out)} in {path} stay local, since hf_calib did not write them. "
                "To push a tokenizer or processor, give it to the trainer as processing_class."
            )
        self.wait()
        if not blocking:
            return self._api.run_as_future(self._commit, repository, files, message, **options)
        try:
            return self._commit(repository, files, message, **options)
        except InputError:
            raise
        except Exception as error:
            retry = "To retry, push again"
            if all(_for_upload(name, files) == file and file == path / name for name, file in files.items()):
                included = " ".join(f"--include {shlex.quote(name)}" for name in files)
                retry += f", or run: hf upload {repository} {shlex.quote(str(path))} . {included}"
            raise StorageError(
                f"The push to {repository} failed ({_gist(error)}). The model is whole in {path}. {retry}"
            ) from error

    def _commit(
        self,
        repository: str,
        files: Mapping[str, Path],
        message: str | None,
        token: str | None = None,
        revision: str | None = None,
    ) -> Any:
        place: Json = {"token": token or self.token, "revision": revision or self.revision}
        stale = self._stale_files(repository, files, place) if RECORD_NAME in files else []
        operations: list[Any] = [CommitOperationAdd(name, _for_upload(name, files)) for name in files]
        return self._api.create_commit(
            repository,
            [*operations, *map(CommitOperationDelete, stale)],
            commit_message=message or "Upload the model",
            **place,
        )

    def _stale_files(self, repository: str, files: Mapping[str, Path], place: Json) -> list[str]:
        """What an earlier push left that would be loaded in place of the new weights, or that describes old ones."""
        try:
            present = self._api.list_repo_files(repository, **place)
        except RevisionNotFoundError:
            return []
        adapter = json.loads(files[_ADAPTER[0]].read_bytes()) if _ADAPTER[0] in files else {}
        of_weights = _ADAPTER if adapter.get("base_model_name_or_path") == repository else _ADAPTER + _WHOLE_MODEL
        replaced = [name for name in present if name not in files]
        weights = [name for name in replaced if any(fnmatch(name, pattern) for pattern in of_weights)]
        if RECORD_NAME in present:
            return weights + [
                name
                for name in replaced
                if name in (PRIOR_NAME, FAMILIARITY_NAME, "reliability.png", "robustness.json")
            ]
        if weights:
            raise InputError(
                f"{repository} holds {weights[0]}, which hf_calib did not write, and which would be loaded in place "
                "of this model. Delete it there, or choose another hub_model_id."
            )
        return []


def _for_upload(name: str, files: Mapping[str, Path]) -> Path | bytes:
    """A record must not point to a prior that stays local."""
    path = files[name]
    if path.name == RECORD_NAME and PRIOR_NAME not in files:
        content = json.loads(path.read_bytes())
        return json_text(content | {"prior_file": None}).encode() if content["prior_file"] else path
    return _without_local_paths(path)


def _without_local_paths(path: Path) -> Path | bytes:
    """The file; or, if it is a config that names a place on this machine, its content with null there."""
    if not (path.name.endswith("config.json") or path.name == STATE_NAME):
        return path

    def is_local(key: str, value: object) -> bool:
        return key.endswith(_PATH_KEYS) and isinstance(value, str) and (os.path.isabs(value) or os.path.exists(value))

    original = path.read_bytes()
    content = json.loads(
        original,
        object_hook=lambda entries: {key: None if is_local(key, value) else value for key, value in entries.items()},
    )
    if json.dumps(content) == json.dumps(json.loads(original)):
        return path
    if path.name == "adapter_config.json":
        logger.warning(
            "The adapter's base model is a local folder, whose path is left out of the upload. Others need that model "
            "to use it. `hf-calib export --push_to_hub` publishes the two merged."
        )
    return json_text(content).encode()


def _gist(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def _is_refusal(error: Exception) -> bool:
    return isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403)
