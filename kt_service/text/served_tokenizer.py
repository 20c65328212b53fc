"""Finds the tokenizer that the settings name, and downloads no weights for it."""

from pathlib import Path

from kt_service.checkpoint import find_model
from kt_service.config import Settings
from kt_service.errors import StartError
from kt_service.text.tokenizer import Tokenizer, load_tokenizer


def served_tokenizer(settings: Settings, model_folder: Path | None = None) -> tuple[Tokenizer | None, Path]:
    """With the folder that it came from. A caller who has found the model's folder saves a second search."""
    if settings.tokenizer_path is None:
        folder = model_folder or find_model(settings.model, "dummy")
        return load_tokenizer(folder, settings.trust_remote_code), folder
    folder = Path(settings.tokenizer_path).expanduser()
    if not folder.is_dir():
        folder = find_model(settings.tokenizer_path, "dummy", lambda _: None)
    if (tokenizer := load_tokenizer(folder, settings.trust_remote_code)) is None:
        raise StartError(f"--tokenizer-path: {folder} holds no tokenizer; give the folder with its tokenizer.json")
    return tokenizer, folder
