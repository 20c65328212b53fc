"""Finds the tokenizer that the settings name, and downloads no weights for it."""

from pathlib import Path

from kt_service.checkpoint.hub import find_tokenizer
from kt_service.common.errors import StartError
from kt_service.common.settings import Settings
from kt_service.text.tokenizer.template_files import read_template
from kt_service.text.tokenizer.tokenizer import Tokenizer, load_tokenizer


def served_tokenizer(settings: Settings, model_folder: Path) -> Tokenizer | None:
    folder = find_tokenizer(settings, model_folder)
    tokenizer = load_tokenizer(folder, settings.trust_remote_code)
    if tokenizer is None and settings.tokenizer_path is not None:
        raise StartError(f"--tokenizer-path: {folder} holds no tokenizer; give the folder with its tokenizer.json")
    if settings.chat_template is None:
        return tokenizer
    if tokenizer is None:
        raise StartError(f"--chat-template needs a tokenizer, and {folder} holds none; give --tokenizer-path too")
    return tokenizer.with_template(read_template(settings.chat_template))
