"""DeepSeek-V4's chat format, which its releases define only in Python code.

Neighbouring messages of users and tools make one turn. The model reasons only if `thinking` is set, and without tool
definitions it never sees the reasoning behind its earlier answers.
"""

import ast
import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from kt_service.common.errors import StartError

logger = logging.getLogger(__name__)

ENCODER = "encoding/encoding_dsv4.py"
PLACEHOLDERS = {"{dsml_token}": "｜DSML｜", "{thinking_start_token}": "<think>", "{thinking_end_token}": "</think>"}

CHAT_TEMPLATE = """
{{- '<｜begin▁of▁sentence｜>' }}
{%- if thinking and efforts %}{{ efforts.get(reasoning_effort | default(default_effort), '') }}{% endif %}
{%- set asking = ('user', 'tool') %}
{%- set system = messages[0].role == 'system' %}
{{- messages[0].content if system }}
{%- if tools and about_tools %}
    {%- set schemas = tools | map(attribute='function') | map('tojson') | join('\\n') %}
    {{- '\\n\\n' + about_tools.replace('{tool_schemas}', schemas) }}
{%- endif %}
{%- for message in messages[1 if system else 0:] %}
    {%- if message.role in asking %}
        {{- '\\n\\n' if not loop.first and loop.previtem.role in asking else '<｜User｜>' }}
        {{- '<tool_result>' + message.content + '</tool_result>' if message.role == 'tool' else message.content }}
    {%- elif message.role == 'assistant' %}
        {{- '<｜Assistant｜>' }}
        {%- if thinking and (tools or loop.last) %}{{ '<think>' + message.reasoning_content | default('') }}{% endif %}
        {{- '</think>' + message.content }}
        {%- for call in message.tool_calls %}
            {{- '\\n\\n<｜DSML｜tool_calls>' if loop.first }}
            {{- '\\n<｜DSML｜invoke name="' + call.function.name + '">\\n' }}
            {%- for key, value in call.function.arguments | items %}
                {{- '<｜DSML｜parameter name="' + key + '" string="' + (value is string) | tojson + '">' }}
                {{- (value if value is string else value | tojson) + '</｜DSML｜parameter>' }}
                {{- '\\n' if not loop.last }}
            {%- endfor %}
            {{- '\\n</｜DSML｜invoke>' }}
            {{- '\\n</｜DSML｜tool_calls>' if loop.last }}
        {%- endfor %}
        {{- '<｜end▁of▁sentence｜>' }}
    {%- else %}
        {{- message.content }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<｜Assistant｜>' + ('<think>' if thinking else '</think>') }}
{%- endif %}
"""


def chat_template(folder: Path) -> str:
    """Writes the template with the words in which the release itself presents tools and asks for each effort."""
    path = next((path for path in (folder / ENCODER, folder / Path(ENCODER).name) if path.is_file()), None)
    texts = _constants(path) if path else {}
    if not (about_tools := texts.get("TOOLS_TEMPLATE", "")):
        logger.warning(
            f"{folder / ENCODER} is missing or has no TOOLS_TEMPLATE; tools will be described in other words"
        )
    for placeholder, text in PLACEHOLDERS.items():
        about_tools = about_tools.replace(placeholder, text)
    # The first releases have words for the most effort only, and reason at "high" without any.
    efforts = texts.get("REASONING_EFFORT_PROMPTS") or {"high": "", "max": texts.get("REASONING_EFFORT_MAX", "")}
    values = {
        "about_tools": about_tools,
        "efforts": efforts,
        "default_effort": texts.get("DEFAULT_REASONING_EFFORT", ""),
    }
    settings = (f"{{%- set {name} = {json.dumps(text, ensure_ascii=False)} %}}" for name, text in values.items())
    return "".join(settings) + CHAT_TEMPLATE


def _constants(path: Path) -> dict[str, Any]:
    """Gives the constants of a Python file, which is parsed and never run."""
    try:
        statements = ast.parse(path.read_bytes()).body
    except (OSError, SyntaxError, ValueError) as error:
        raise StartError(f"cannot read {path} ({error}); download it again") from None
    constants = {}
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                with suppress(ValueError):  # it is computed
                    constants[name] = ast.literal_eval(value)
    return constants
