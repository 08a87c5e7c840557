"""Uploads to the Hub, with errors that say what to do."""

import logging
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError
from transformers.trainer_utils import HubStrategy

from hf_calib.errors import InputError, StorageError

logger = logging.getLogger(__name__)

# These hold local paths, the token, or rows of the user's data.
_KEPT_LOCAL = (
    "_*",
    "checkpoint-*",
    "trainer_state.json",
    "training_args.bin",
    "*_predictions.*",
    "*_translations.*",
    "report.html",
)
_ONLY_FOR_RESUMING = (
    "optimizer*",
    "scheduler*",
    "scaler*",
    "rng_state*",
    "stream_position.json",
    "*_fsdp*",
    "calibration/head.safetensors",
    "README.md",
)


class Uploads:
    def __init__(self, args: Any) -> None:
        self._args, self._api = args, HfApi(library_name="hf_calib")
        self._pending: list[Future] = []

    def create_repository(self, token: str | None, private: bool | None) -> str:
        args = self._args
        name, token = args.hub_model_id or Path(args.output_dir).absolute().name, token or args.hub_token
        remedy = "Run `hf auth login`, or set HF_TOKEN, with a token that may write there; or turn push_to_hub off."
        if not (token or get_token()):
            raise InputError(f"Pushing to {name} needs a Hugging Face token, and none was found. {remedy}")
        private = args.hub_private_repo if private is None else private
        try:
            repository = self._api.create_repo(name, token=token, private=private, exist_ok=True).repo_id
            self._check_write_access(repository, token)
            return repository
        except Exception as error:
            if _is_refusal(error):
                raise InputError(f"The Hub refused the token for {name}. {remedy}") from None
            raise InputError(
                f"Could not create {name} on the Hub ({_gist(error)}). Check hub_model_id and the connection."
            ) from error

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

    def push_checkpoint(self, repository: str, checkpoint: Path, step: int) -> None:
        """In the background. A failure is only a warning, since the next push makes up for it."""
        args = self._args
        if args.hub_strategy == HubStrategy.END or (self.busy and not args.hub_always_push):
            return
        uploads: list[dict[str, Any]] = [{"ignore_patterns": [*_KEPT_LOCAL, *_ONLY_FOR_RESUMING]}]
        if args.hub_strategy != HubStrategy.EVERY_SAVE:
            name = "last-checkpoint" if args.hub_strategy == HubStrategy.CHECKPOINT else checkpoint.name
            uploads.append({"path_in_repo": name, "ignore_patterns": ["README.md"]})

        def warn_of_failure(job: Future) -> None:
            if error := job.exception():
                logger.warning(f"Could not push {checkpoint.name} ({_gist(error)}). It is whole on disk.")

        for upload in uploads:
            message = f"Training in progress, step {step}"
            job = self._upload(repository, checkpoint, message, None, None, run_as_future=True, **upload)
            job.add_done_callback(warn_of_failure)
            self._pending.append(job)

    def push_run(
        self, repository: str, message: str | None, blocking: bool, token: str | None, revision: str | None
    ) -> Any:
        folder = self._args.output_dir
        self.wait()
        try:
            options = {"ignore_patterns": list(_KEPT_LOCAL), "run_as_future": not blocking}
            return self._upload(repository, folder, message, token, revision, **options)
        except Exception as error:
            excluded = " ".join(f"--exclude '{pattern}'" for pattern in _KEPT_LOCAL)
            raise StorageError(
                f"The push to {repository} failed ({_gist(error)}). The model is whole in {folder}. To retry, call "
                f"trainer.push_to_hub() again, or run: hf upload {repository} '{folder}' . {excluded}"
            ) from error

    def _upload(
        self, repository: str, folder: Any, message: str | None, token: str | None, revision: str | None, **options: Any
    ) -> Any:
        return self._api.upload_folder(
            repo_id=repository,
            folder_path=folder,
            commit_message=message,
            token=token or self._args.hub_token,
            revision=revision or self._args.hub_revision,
            **options,
        )


def _gist(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def _is_refusal(error: Exception) -> bool:
    return isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403)
