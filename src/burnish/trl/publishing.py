"""The part of a trainer that saves its model and uploads it."""

from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, ModelCard, ModelCardData

from burnish.config.stored import MANIFEST
from burnish.training.checkpoints import seal_again
from burnish.trl.configs import Arguments
from burnish.trl.output import MODEL_FILES, Output
from burnish.trl.steering import Steering

_CARD = "README.md"


class Publishing:
    """Every rank calls these, and the first writes."""

    args: Arguments
    model: Any
    processing_class: Any
    _rank: int
    _output: Output
    _steering: Steering | None

    def save_model(self, output_dir: Any = None, _internal_call: bool = False) -> None:
        """The adapter, or else the whole model, with the tokenizer."""
        folder = Path(output_dir or self.args.output_dir).resolve()
        files = self._write_model(folder)
        if self.args.push_to_hub and not self._rank and not self._steering:
            self._upload(folder, files, "Model save", None, None)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        **card: Any,
    ) -> Any:
        """Uploads the model and its card, and none of the run's logs or checkpoints. It always blocks."""
        folder = Path(self.args.output_dir).resolve()
        files = self._write_model(folder)
        if self._rank:
            return None
        self.create_model_card(**card)
        return self._upload(folder, files, commit_message, token, revision)

    def create_model_card(
        self,
        model_name: str | None = None,
        dataset_name: str | None = None,
        tags: Any = None,
        **metadata: Any,
    ) -> None:
        if self._rank:
            return
        folder, base, method = Path(self.args.output_dir), self.model.name_or_path, self.args._method
        name, origin = model_name or folder.resolve().name, None if Path(base).exists() else base
        data = ModelCardData(
            model_name=name,
            base_model=origin,
            datasets=dataset_name or metadata.get("dataset"),
            library_name="peft" if getattr(self.model, "peft_config", None) else "transformers",
            tags=["burnish", method, *([tags] if isinstance(tags, str) else tags or ())],
            license=metadata.get("license"),
            language=metadata.get("language"),
        )
        text = f"# {name}\n\n{origin or 'A language model'}, trained by {method.upper()} with Burnish.\n"
        self._output.make_room(folder.resolve(), [_CARD])
        ModelCard(f"---\n{data.to_yaml()}\n---\n\n{text}").save(folder / _CARD)

    def _write_model(self, folder: Path) -> list[str]:
        """Returns the names of the tokenizer's files."""
        is_training = self._steering and self._steering.run
        weights = (
            self._steering.method.parts.learner.policy.weights if self._steering and is_training else None
        )
        collected = weights.collect() if weights else None
        if self._rank:
            return []
        is_base = folder == Path(self.model.name_or_path).resolve() and hasattr(self.model, "peft_config")
        self._output.make_room(folder, ["adapter_*"] if is_base else MODEL_FILES)
        if weights:
            weights.save(folder, collected)
        else:
            self.model.save_pretrained(folder)
        files = self.processing_class.save_pretrained(folder)
        if (folder / MANIFEST).is_file():  # scripts like to save to final/
            seal_again(folder)
        return [Path(file).name for file in files or ()]

    def _upload(
        self, folder: Path, files: list[str], message: str | None, token: str | None, revision: str | None
    ) -> Any:
        args, api = self.args, HfApi(token=token or self.args.hub_token)
        name = args.hub_model_id or Path(args.output_dir).resolve().name
        return api.upload_folder(
            repo_id=api.create_repo(name, private=args.hub_private_repo, exist_ok=True).repo_id,
            folder_path=folder,
            commit_message=message,
            revision=revision or args.hub_revision,
            allow_patterns=[
                *MODEL_FILES,
                *files,
                "tokenizer*",
                "*processor_config.json",
                "chat_template.*",
                _CARD,
            ],
        )
