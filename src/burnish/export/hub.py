"""Uploads an export to the Hugging Face Hub. A repository is private unless the user asks otherwise."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from burnish.errors import BurnishError, InputError, RunFailed, brief, shortened
from burnish.logs.display import Display

# A loader may take one of these, left by an earlier upload, in place of the new files.
_WEIGHTS = "*.safetensors", "*.safetensors.index.json", "*.gguf", "adapter_config.json"


class Repository:
    """Where an export will go. Making one checks the name, the token and its privacy, and writes nothing."""

    def __init__(self, name: str, public: bool) -> None:
        try:
            validate_repo_id(name)
        except HFValidationError:
            raise InputError(
                f"'push' is {brief(name)}. Make it a repository's name, such as my-name/my-model."
            ) from None
        if not (token := get_token()):
            raise InputError("--push needs a token that can write. Set HF_TOKEN in the environment.")
        self._token, self._public, self._api = token, public, HfApi(token=token)
        with self._failing(InputError, "The hub cannot be used", "Check HF_TOKEN and the connection."):
            user = self._api.whoami()["name"]
            self.name = name if "/" in name else f"{user}/{name}"
            with suppress(RepositoryNotFoundError):
                self._require_privacy(self._api.model_info(self.name).private, "")

    def upload(self, folder: Path, display: Display) -> None:
        again = ["hf", "upload", self.name, str(folder), *["--private"] * (not self._public)]
        kept = f"The export is whole in {folder}."
        with self._failing(RunFailed, "The upload failed", f"{kept} To try again: {shlex.join(again)}"):
            # This leaves an existing repository as it is, and one may have been made since the first look.
            self._api.create_repo(self.name, private=not self._public, exist_ok=True)
            before = self._api.model_info(self.name)
            self._require_privacy(before.private, f" {kept}")
            self._api.upload_folder(
                repo_id=self.name, folder_path=folder, commit_message="Upload a model trained with Burnish"
            )
        visibility = "private" if before.private else "public"
        display.note(f"Uploaded to {self._api.endpoint}/{self.name}, which is {visibility}.")
        if self._public and before.private:
            display.warn(f"{self.name} was private, and stays so. Make it public in its settings on the hub.")
        names = (file.rfilename for file in before.siblings or ())
        if stale := [n for n in names if any(fnmatch(n, p) for p in _WEIGHTS) and not (folder / n).exists()]:
            display.warn(
                f"{self.name} still holds {shortened(', '.join(stale), 200)} from before, which may be "
                "loaded in place of this model. Delete what you no longer need."
            )

    def _require_privacy(self, is_private: bool | None, more: str) -> None:
        if not is_private and not self._public:
            raise InputError(
                f"{self.name} is a public repository, so nothing was uploaded. Add --public to publish the "
                f"model there, or push to another name.{more}"
            )

    @contextmanager
    def _failing(self, kind: type[BurnishError], what: str, advice: str) -> Iterator[None]:
        try:
            yield
        except BurnishError:
            raise
        except Exception as error:  # the client, its transport and its Rust uploader share no narrower base
            reason = " ".join(str(error).replace(self._token, "***").split())
            raise kind(f"{what} ({type(error).__name__}: {shortened(reason, 400)}). {advice}") from None
