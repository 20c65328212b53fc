"""Reads the templates that flags and adapters bring, finds their faults, and repairs those of published ones."""

import os
from pathlib import Path

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import render_jinja_template

from kt_service.checkpoint.adapter.folder import is_there
from kt_service.checkpoint.config import read_json, read_text, reading
from kt_service.common.errors import StartError

# In a template that holds the first text, the second is replaced by the third.
REPAIRS = (
    # DeepSeek-V2.5, V3 and R1 open the section of results only in the first round of calls.
    ("is_output_first", "set ns.is_tool = false", "set ns.is_output_first = true %}{% set ns.is_tool = false"),
    # The first Kimi-K2 numbers each message's calls anew, so that the results of a second round name no call.
    ("<|im_middle|>", "'functions.' + func_name + ':' + loop.index0|string", "tool_call['id']"),
    # llama.cpp's Kimi-K2 keeps the ids in a list, which no template may change here.
    ("<|im_middle|>", "tool_response_queue.ids.append(formatted_id)", "none"),
    (
        "tool_response_queue",
        "'functions.' + message.get('name', 'unknown') + ':' + (tool_call_counter.value | string)",
        "message.tool_call_id",
    ),
    # Mixtral-8x22B drops the system message unless the user speaks last, and always drops the text before a call.
    ("set user_messages", "loop.last and system_message", "message is sameas user_messages[-1] and system_message"),
    (
        "set user_messages",
        '{{- "[TOOL_CALLS] [" }}',
        '{{- " " + message.content if message.content }}{{- "[TOOL_CALLS] [" }}',
    ),
    # gpt-oss drops the reasoning before a call once an answer follows, and with it what it told the user there.
    (
        "future_final_message",
        '{{- "<|start|>assistant to=" }}',
        '{{- "<|start|>assistant<|channel|>commentary<|message|>" + message.preamble + "<|end|>" '
        'if message.preamble and future_final_message.found }}{{- "<|start|>assistant to=" }}',
    ),
    # Gemma 4 prints the text before calls after their results, and ends the turn there without opening another.
    ("tool_responses", "{{- '<|tool_call>call:'", "{{- message.preamble if loop.first }}{{- '<|tool_call>call:'"),
    # Its first release opens the model's turn again after results, though it is still open.
    (
        "tool_responses",
        r"'<|turn>' + role + '\n' }}",
        r"'<|turn>' + role + '\n' if not (role == 'model' and loop.previtem and loop.previtem.tool_responses) }}",
    ),
)
NAMED_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
OLDER_FILES = ("tokenizer_config.json", "chat_template.json")  # a tokenizer's, then a multimodal processor's


def repaired(source: str) -> str:
    for mark, faulty, right in REPAIRS:
        if mark in source:
            source = source.replace(faulty, right)
    return source


def template_fault(source: str) -> str | None:
    """Why this text cannot serve as a chat template, as the end of a sentence that begins with its file's name."""
    try:
        render_jinja_template([], chat_template=source)
    except TemplateSyntaxError as error:
        return f"does not compile (line {error.lineno}: {error.message})"
    return None if "messages" in source else "never uses `messages`, so it is no chat template in Jinja"


def read_template(path: str) -> str:
    """The source of the template that --chat-template names."""
    if fault := template_fault(source := read_text(Path(os.path.expanduser(path)))):
        raise StartError(f"--chat-template: {path} {fault}; correct it")
    return source


def checked_adapter_template(folder: str | os.PathLike[str]) -> str | None:
    """Gives the adapter's own template, or None if it has none, and refuses one that does not compile."""
    if (source := adapter_template(folder)) and (fault := template_fault(source)):
        raise StartError(f"the chat template in {folder} {fault}; correct it or delete it")
    return source


def adapter_template(folder: str | os.PathLike[str]) -> str | None:
    """Reads the adapter's template, if any. As in transformers, a file of its own wins over an entry in a JSON file."""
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
