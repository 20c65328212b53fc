"""Reads an adapter's own chat template, from wherever its trainer saved it."""

import os
from pathlib import Path

from kt_service.checkpoint.adapter.folder import is_there
from kt_service.checkpoint.config import read_json, read_text, reading
from kt_service.common.errors import StartError

NAMED_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
OLDER_FILES = ("tokenizer_config.json", "chat_template.json")  # a tokenizer's, then a multimodal processor's


def adapter_template(folder: str | os.PathLike[str]) -> str | None:
    """None if there is none. As in transformers, a file of its own wins over an entry in a JSON file."""
    with reading(folder := Path(os.path.expanduser(folder))):
        named = {name: read_text(folder / file) for name, file in NAMED_FILES.items() if is_there(folder / file)}
        for file in OLDER_FILES:
            if not named and is_there(folder / file):
                named = _templates_in(folder / file)
    default, tool_use = named.get("default"), named.get("tool_use")
    if not (default and tool_use):
        return default or tool_use or None
    # One source that chooses as transformers does. Jinja drops a newline after a tag, and one at a template's end.
    tool_use, default = (source.removesuffix("\n").removesuffix("\r") for source in (tool_use, default))
    return f"{{% if tools is not none %}}\n{tool_use}{{%+ else %}}\n{default}{{%+ endif %}}"


def _templates_in(path: Path) -> dict[str, str]:
    entry = read_json(path, "save the adapter again").get("chat_template") or []
    named = {}
    for item in entry if isinstance(entry, list) else [{"name": "default", "template": entry}]:
        match item:
            case {"name": str(name), "template": str(source)}:
                named[name] = source
            case _:
                raise StartError(f"{path}: chat_template must be text, or a list of objects with name and template")
    return named
