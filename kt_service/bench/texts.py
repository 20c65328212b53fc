"""The text that a benchmark reads."""

from pathlib import Path
from pydoc_data.topics import topics

from kt_service.common.errors import StartError

DEFAULT_TOPICS = ("execmodel", "objects", "exceptions", "compound")  # of the Python reference manual


def read_tokens(folder: Path, path: Path | None, most: int, trust_remote_code: bool) -> list[int]:
    from kt_service.text.tokenizer.tokenizer import load_tokenizer  # slow to import

    try:
        text = path.read_text(encoding="utf-8-sig") if path else "\n".join(topics[name] for name in DEFAULT_TOPICS)
    except (OSError, UnicodeError) as error:
        raise StartError(f"cannot read --text {path} ({error}); give a UTF-8 text file") from None
    if (tokenizer := load_tokenizer(folder, trust_remote_code)) is None:
        raise StartError(f"{folder} has no tokenizer; give a model that has one")
    token_ids = tokenizer.encode(text, add_special_tokens=False)[:most]
    if len(token_ids) < 2:
        raise StartError("the text must have at least 2 tokens; give a longer --text or more --tokens")
    return token_ids
