"""Opens a tokenizer in each form in which models ship one. A folder's code runs only if the user trusts it."""

import json
import re
from importlib import import_module
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedTokenizerBase, TokenizersBackend

from kt_service.checkpoint.config import read_json, read_text, refuse_lfs_pointer, shown
from kt_service.checkpoint.documents import vocabulary_of
from kt_service.checkpoint.folders import linked_folder, utf8_folder
from kt_service.checkpoint.gguf.parts import is_gguf
from kt_service.checkpoint.gguf.tokenizer import tokenizer_files
from kt_service.common.errors import StartError

TEXT_FILES = (  # those that `transformers` reads for a tokenizer
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt", "config.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
)
METASPACE = re.compile(r'\{\s*"type":\s*"Metaspace"[^{}]*\}')


def open_tokenizer(folder: Path, trust_code: bool) -> PreTrainedTokenizerBase | None:
    if not is_gguf(folder):
        return _open_folder(folder, trust_code)
    with linked_folder(tokenizer_files(vocabulary_of(folder))) as written:
        try:
            return _open_folder(written, trust_code=False)
        except StartError as error:
            raise StartError(str(error).replace(str(written), str(shown(folder)))) from None


def _open_folder(folder: Path, trust_code: bool) -> PreTrainedTokenizerBase | None:
    path = folder / "tokenizer_config.json"
    settings = read_json(path) if path.exists() else {}
    try:
        if not (kind := _class_of(folder, settings, trust_code)):
            return None
        for path in filter(Path.is_file, (folder / "tokenizer.model", folder / "tiktoken.model")):
            refuse_lfs_pointer(path, path.read_bytes())
        with utf8_folder(folder, TEXT_FILES, _read) as readable:
            tokenizer = kind.from_pretrained(readable, local_files_only=True)
        # transformers 5 overlooks this key, on which DeepSeek's tokenizers rely.
        if settings.get("add_bos_token") and str(settings.get("tokenizer_class")).startswith("LlamaTokenizer"):
            tokenizer.add_bos_token = True
        return tokenizer
    except StartError:
        raise
    except ImportError as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name
        cure = f"run `pip install {missing}`" if missing else "install it, or download the tokenizer's newest files"
        raise StartError(f"the tokenizer in {folder} cannot import what it needs ({error}); {cure}") from error
    except Exception as error:  # the Rust library raises plain Exception
        raise StartError(f"cannot read the tokenizer in {folder} ({error}); download its files again") from error


def _class_of(folder: Path, settings: dict[str, Any], trust_code: bool) -> Any:
    # Not AutoTokenizer: that imports torch, may run the config's code too, and may rebuild a published pipeline.
    if (folder / "tokenizer.json").exists():
        return TokenizersBackend
    auto_map = settings.get("auto_map") or {}
    if own := next(filter(None, auto_map if isinstance(auto_map, list) else auto_map.get("AutoTokenizer", ())), None):
        if not trust_code:
            raise StartError(
                f"the tokenizer in {folder} is code that came with the model ({own}), and there is no tokenizer.json; "
                "read that code, and pass --trust-remote-code (trust_remote_code=True) to run it"
            )
        return _import_class(folder, own)
    if (folder / "tokenizer.model").exists():
        try:
            import_module("sentencepiece"), import_module("google.protobuf")
        except ImportError:
            raise StartError(
                f"the tokenizer in {folder} is a SentencePiece model; run `pip install sentencepiece protobuf`"
            ) from None
        return TokenizersBackend
    if (folder / "vocab.json").exists():
        kind = getattr(transformers, str(settings.get("tokenizer_class")).removesuffix("Fast"), None)
        if kind and kind is not TokenizersBackend and (folder / "merges.txt").exists():
            return kind
    # Neither file says how text is split into words, and a guess would give wrong tokens.
    if lone := [name for name in ("vocab.json", "tiktoken.model") if (folder / name).exists()]:
        raise StartError(f"{folder} has {lone[0]} without the rest of its tokenizer; download all the model's files")
    if settings:
        raise StartError(
            f"{folder} has tokenizer_config.json but no tokenizer.json; finish the download, "
            "or delete the former to use token ids only"
        )
    return None


def _import_class(folder: Path, name: str) -> Any:
    from transformers.convert_slow_tokenizer import bytes_to_unicode
    from transformers.dynamic_module_utils import get_class_from_dynamic_module
    from transformers.models.gpt2 import tokenization_gpt2

    vars(tokenization_gpt2).setdefault("bytes_to_unicode", bytes_to_unicode)  # where Kimi-K2's code expects it
    return get_class_from_dynamic_module(name, folder, local_files_only=True)


def _read(path: Path) -> str:
    text = read_text(path)
    return METASPACE.sub(_respell_metaspace, text) if path.name == "tokenizer.json" else text


def _respell_metaspace(match: re.Match[str]) -> str:
    """The tokenizers library no longer reads the way in which it used to say that no space is put first."""
    step = json.loads(match[0])
    return json.dumps(step | {"prepend_scheme": "never"}) if step.get("add_prefix_space") is False else match[0]
