"""Each family's way of writing a reply, as a small chat template of our own with the markup of its makers' one."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import AddedToken, Tokenizer

from kt_service.text.chat.chat_format import choose_chat_format
from kt_service.text.tokenizer.tokenizer import load_tokenizer
from tests.support.checkpoints import write_checkpoint

PUBLISHED_FOLDER = Path(__file__).parents[2].parent / "shared/published"
FRAME = """{% if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}
{%- for m in messages %}<|{{ m.role }}|>{% if m.role == 'assistant' %}REPLY
{%- elif m.role == 'tool' %}{{ m.tool_call_id }}={{ m.content }}{% else %}{{ m.content }}{% endif %}<|end|>{% endfor %}
{%- if add_generation_prompt %}<|assistant|>OPENING{% endif %}"""
THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
THINK_TOKENS = "<think> </think> "
VALUE = "{{ v if v is string else v | tojson }}"
DEEPSEEK_TOKENS = " ".join(
    f"<｜tool▁{name}｜>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)


@dataclass(frozen=True)
class Family:
    parser: str
    tokens: str  # the markup that its tokenizer has as tokens
    call: str  # with the call as `c`, its function as `f`, and its arguments in JSON as `a`
    section: tuple[str, str, str] = ("", "", "")  # before, between and after the calls
    thought: str = THINK
    opening: str = ""  # of a reply, in the prompt
    content: str = "{{ m.content }}"
    parallel: bool = True
    ends: tuple[str, ...] = ("<|end|>",)  # what the template writes after a reply

    @property
    def template(self):
        before, between, after = self.section
        reply = (
            f"{self.thought}{self.content}{{% for c in m.tool_calls %}}{{% set f = c.function %}}"
            f"{{% set a = f.arguments | tojson %}}{{% if loop.first %}}{before}{{% else %}}{between}{{% endif %}}"
            f"{self.call}{{% if loop.last %}}{after}{{% endif %}}{{% endfor %}}"
        )
        parts = (part.replace("\n", "{{ '\\n' }}") for part in (reply, self.opening))
        return FRAME.replace("REPLY", next(parts)).replace("OPENING", next(parts))


@dataclass(frozen=True)
class PublishedFamily(Family):
    """A family with its makers' own template."""

    call: str = ""
    file: str = ""

    @property
    def template(self):
        return (PUBLISHED_FOLDER / self.file).read_text("utf-8")


def each_argument(text):
    return "{% for k, v in f.arguments.items() %}" + text + "{% endfor %}"


JSON_CALL = '{"name": "{{ f.name }}", "arguments": {{ a }}'
DELIMITED = (
    "{% macro delimited(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for key in v %}{{ ',' if not loop.first }}{{ key }}:{{ delimited(v[key]) }}{% endfor %}{{ '}' }}"
    "{% elif v is iterable %}[{% for item in v %}{{ ',' if not loop.first }}{{ delimited(item) }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
FAMILIES = {
    "granite-3.0": Family("granite", "<|tool_call|>", JSON_CALL + "}", ("<|tool_call|>[", ", ", "]"), thought=""),
    "granite": Family(
        "granite", "<|tool_call|>", JSON_CALL + "}", ("{# <|tool_call|> #}<tool_call>[", ", ", "]"), thought=""
    ),
    "mixtral": Family(
        "mistral", "[TOOL_CALLS]", JSON_CALL + ', "id": "{{ c.id }}"}', ("[TOOL_CALLS] [", ", ", "]"), thought=""
    ),
    "qwen3": Family(
        "qwen",
        THINK_TOKENS + "<tool_call> </tool_call>",
        "<tool_call>\n" + JSON_CALL + "}\n</tool_call>",
        ("{{ '\\n' if m.content }}", "\n", ""),
    ),
    "qwen3.5": Family(
        "qwen3_coder",
        THINK_TOKENS + "<tool_call> </tool_call>",
        "<tool_call>\n<function={{ f.name }}>\n"
        + each_argument(
            "<parameter={{ k }}>\n{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n"
        )
        + "</function>\n</tool_call>",
        ("{{ '\\n\\n' if m.content }}", "\n", ""),
        opening="<think>\n",
    ),
    "deepseek-v3": Family(
        "deepseekv3",
        DEEPSEEK_TOKENS,
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n```json\n{{ a }}\n```<｜tool▁call▁end｜>",
        ("<｜tool▁calls▁begin｜>", "\n", "<｜tool▁calls▁end｜>"),
        thought="",
    ),
    "deepseek-v3.1": Family(
        "deepseekv31",
        THINK_TOKENS + DEEPSEEK_TOKENS,
        "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>{{ '' + f.arguments }}<｜tool▁call▁end｜>",
        ("<｜tool▁calls▁begin｜>", "", "<｜tool▁calls▁end｜>"),
        thought="<think>{{ m.reasoning_content }}</think>",
        opening="<think>",
    ),
    "deepseek-v4": Family(
        "deepseekv4",
        THINK_TOKENS + "｜DSML｜",
        '<｜DSML｜invoke name="{{ f.name }}">\n'
        + each_argument(
            '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | lower }}">' + VALUE + "</｜DSML｜parameter>\n"
        )
        + "</｜DSML｜invoke>\n",
        ("\n\n<｜DSML｜tool_calls>\n", "", "</｜DSML｜tool_calls>"),
        thought="<think>{{ m.reasoning_content }}</think>",
        opening="<think>",
    ),
    "kimi": Family(
        "kimi_k2",
        THINK_TOKENS
        + "<|tool_calls_section_begin|> <|tool_calls_section_end|> "
        + "<|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|>",
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ a }}<|tool_call_end|>",
        ("<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>"),
        thought="<think>{{ m.reasoning_content }}</think>",
    ),
    "glm-4.5": Family(
        "glm",
        THINK_TOKENS + "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
        "\n<tool_call>{{ f.name }}\n"
        + each_argument("<arg_key>{{ k }}</arg_key>\n<arg_value>" + VALUE + "</arg_value>\n")
        + "</tool_call>",
        thought="\n<think>{{ m.reasoning_content }}</think>{{ '\\n' if m.content }}",
    ),
    "glm-4.7": Family(
        "glm",
        THINK_TOKENS + "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
        "<tool_call>{{ f.name }}"
        + each_argument("<arg_key>{{ k }}</arg_key><arg_value>" + VALUE + "</arg_value>")
        + "</tool_call>",
        thought="<think>{{ m.reasoning_content }}</think>",
        opening="<think>",
    ),
    "minimax-m2": Family(
        "minimax-m2",
        THINK_TOKENS + "<minimax:tool_call> </minimax:tool_call>",
        '<invoke name="{{ f.name }}">\n'
        + each_argument('<parameter name="{{ k }}">' + VALUE + "</parameter>\n")
        + "</invoke>\n",
        ("\n<minimax:tool_call>\n", "", "</minimax:tool_call>"),
        opening="<think>\n",
    ),
    "gemma-4": Family(
        "gemma4",
        '<|channel> <channel|> <|tool_call> <tool_call|> <|"|>',
        DELIMITED + "<|tool_call>call:{{ f.name }}{{ delimited(f.arguments) }}<tool_call|>",
        thought="{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}",
    ),
    "gpt-oss": Family(
        "gpt-oss",
        "<|start|> <|channel|> <|constrain|> <|message|> <|call|> <|return|>",
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ a }}",
        thought="{% if m.thinking or m.reasoning_content %}<|channel|>analysis<|message|>"
        "{{ m.thinking or m.reasoning_content }}<|end|><|start|>assistant{% endif %}",
        content="{% if not m.tool_calls %}<|channel|>final<|message|>{{ m.content }}{% endif %}",
        parallel=False,
    ),
}
QWEN_TOKENS = THINK_TOKENS + "<|im_start|> <|im_end|> <tool_call> </tool_call> <tool_response> </tool_response>"
GEMMA_TOKENS = (
    FAMILIES["gemma-4"].tokens + " <|turn> <turn|> <|tool> <tool|> <|tool_response> <tool_response|> <|think|>"
)


def qwen(parser, file, thought=THINK):
    return PublishedFamily(parser, QWEN_TOKENS, file=file, thought=thought, ends=("<|im_end|>\n",))


PUBLISHED_FAMILIES = {
    "Qwen3.8": qwen("qwen3_coder", "newer/Qwen3.8-Flash-Next/sibling-27B.chat_template.jinja"),
    "Qwen3.8-Max": qwen("qwen3_coder", "templates/xinference--qwen3.8-max.jinja"),
    "Qwen3.6": qwen("qwen3_coder", "newer/Qwen3.6-35B-A3B/chat_template.jinja"),
    "Qwen3.6-original": qwen("qwen3_coder", "newer/Qwen3.6-35B-A3B/original.chat_template.jinja"),
    "Qwen3-Next-Instruct": qwen("qwen", "templates/xinference--Qwen3-Next-Instruct.jinja", thought=""),
    "Qwen3-Next-Thinking": qwen("qwen", "templates/xinference--Qwen3-Next-Thinking.jinja"),
    "Qwen3-Coder": qwen("qwen3_coder", "templates/llamacpp--Qwen3-Coder.jinja", thought=""),
    "GLM-4.7-Flash": PublishedFamily(
        "glm", FAMILIES["glm-4.7"].tokens + " <|observation|>", file="templates/llamacpp--GLM-4.7-Flash.jinja", ends=()
    ),
    "Gemma-4": PublishedFamily(
        "gemma4", GEMMA_TOKENS, file="newer/Gemma-4-26B-A4B/chat_template.jinja", ends=("<turn|>\n", "<|tool_response>")
    ),
}


def write_family(folder, family, with_tokens=True, preface=""):
    """Gives a model's folder the family's template, and its tokens. The first ids stay the bytes."""
    if not folder.exists():
        write_checkpoint(folder, {"model_type": "any"}, {"unused": torch.ones(1)}, shards=1)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for token in family.tokens.split() * with_tokens:
        is_special = token.startswith(("<|", "[")) or token.endswith("|>")
        tokenizer.add_tokens([AddedToken(token, special=is_special, normalized=False)])
    tokenizer.add_special_tokens(["<|eos|>"])  # to gpt-oss, <|end|> is not the end
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|eos|>",
        "chat_template": preface + family.template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def chat_format_in(folder, tool_parser="auto", reasoning_parser="auto"):
    return choose_chat_format(load_tokenizer(folder), folder, tool_parser, reasoning_parser)


def tool(name, strict=False, **schema):
    return {
        "type": "function",
        "function": {"name": name, "strict": strict, "parameters": {"type": "object", **schema}},
    }


def assistant(content="", calls=(), reasoning=None):
    made = [
        {"id": f"call_{place}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for place, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": made}
