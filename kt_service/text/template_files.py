"""Reads and checks a chat template that does not come with the tokenizer."""

from pathlib import Path

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import render_jinja_template

from kt_service.errors import StartError


def template_fault(source: str) -> str | None:
    """Why this text cannot serve as a chat template, as the end of a sentence that begins with its file's name."""
    try:
        render_jinja_template([], chat_template=source)
    except TemplateSyntaxError as error:
        return f"does not compile (line {error.lineno}: {error.message})"
    return None if "messages" in source else "never uses `messages`, so it is no chat template in Jinja"


def read_template(given: str) -> str:
    """The source of the template that --chat-template names."""
    try:
        source = Path(given).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartError(f"--chat-template: cannot read {given} ({error}); give a Jinja file in UTF-8") from None
    if fault := template_fault(source):
        raise StartError(f"--chat-template: {given} {fault}; correct it")
    return source
