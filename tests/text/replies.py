"""A family's template, grammar and parser together, with llguidance in this process."""

import json
import random
from functools import reduce

import numpy as np
from llguidance import LLMatcher

from kt_service.common.errors import RequestError
from kt_service.text.chat.messages import read_messages
from kt_service.text.chat.tools import read_tools
from kt_service.text.grammar import matcher_process
from kt_service.text.parsers.reply import Turn
from kt_service.text.parsers.syntaxes import CALL_SYNTAXES
from kt_service.text.tokenizer.detokenizer import Vocabulary
from kt_service.text.tokenizer.tokenizer import load_tokenizer
from tests.text.families import assistant, chat_format_in, tool

EDIT = tool(
    "edit",
    properties={
        "path": {"type": "string"},
        "text": {"type": "string"},
        "line": {"type": "integer"},
        "ratio": {"type": "number"},
        "force": {"type": "boolean"},
        "mode": {"$ref": "#/$defs/mode"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "spans": {"type": "array", "items": {"$ref": "#/$defs/span"}},
    },
    required=["text", "path"],
    **{"$defs": {"mode": {"enum": ["1", "fast", "faster"]}, "span": {"type": "object", "required": ["to"]}}},
)
TOOLS = [EDIT, tool("edit_all", properties={}), tool("fs.stat-2")]
CODE = '\n  if a < b and c["}"] > 1:\n\tprint("é\\n中🦊", </b>)\n\n'
CALLS = [
    ("edit", {"line": -3, "text": CODE, "force": True, "path": "007", "note": None, "mode": "1", "ratio": 2}),
    ("edit_all", {}),
    ("edit", {"path": "", "text": "true", "note": "12", "spans": [{"to": '</parameter>\\"]', "at": [1.5, None]}]}),
    ("fs.stat-2", {"any key": {"a": 1}, "word": "two words"}),
]
SERVICE = '<service>\n  <parameter name="port">80</parameter>\n  <parameter name="text">a</parameter>\n</service>'
QUESTION = {"role": "user", "content": "?"}
THINKING = {"enable_thinking": True}
THOUGHT = "Is a < b?\n\nYes: </thin> is no marker."


def check(field, grammar):
    if fault := LLMatcher.validate_grammar(grammar):
        raise RequestError(field, fault)


class Replies:
    """Judges texts as a model's replies."""

    def __init__(self, chat_format, tokenizer):
        self.chat_format, self.tokenizer = chat_format, tokenizer
        size = max(tokenizer.added) + 1
        self.vocabulary = matcher_process.token_table(Vocabulary(tokenizer).for_grammars(size), size)

    def parse(self, pieces, turn=None):
        parser, reasoning, content, calls = self.chat_format.parser(turn or self.turn()), "", "", []
        for count, piece in enumerate(pieces, 1):
            reply = parser.add(piece, last=count == len(pieces))
            reasoning, content = reasoning + reply.reasoning, content + reply.content
            for call in reply.calls:
                calls += [[call.name, ""]] if call.name else []
                calls[call.index][1] += call.arguments
        return reasoning, content, calls, parser.made_calls

    def matcher(self, turn):
        grammar = matcher_process.OPTIONS + self.chat_format.grammar(turn, check)
        matcher = LLMatcher(self.vocabulary, grammar, log_level=0, limits=matcher_process.LIMITS)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def allows(self, text, turn=None):
        """By the masks, as the sampler sees them."""
        matcher = self.matcher(turn or self.turn())
        for token in [*self.tokenizer.encode(text, add_special_tokens=False), self.vocabulary.eos_token]:
            is_allowed = matcher.compute_logit_bias()[token]
            assert not matcher.is_error(), matcher.get_error()
            if not is_allowed:
                return False
            assert matcher.consume_token(token), matcher.get_error()
        return True


class Model(Replies):
    def __init__(self, folder, family):
        super().__init__(chat_format_in(folder), load_tokenizer(folder))
        self.family = family
        self.thought = THOUGHT if family.thought else ""
        self.calls = CALLS if family.parallel else CALLS[:1]

    def turn(self, tools=TOOLS, **options):
        prompt = self.chat_format.render([QUESTION], {}, THINKING)
        return Turn(start=self.chat_format.start_after(prompt, None), tools=read_tools(tools), **options)

    def written(self, content="", calls=()):
        """What the model would write, by its template. That gets a stand-in for the content, which it may trim."""
        prompt = self.chat_format.render([QUESTION], {}, THINKING)
        messages = read_messages([QUESTION, assistant(content and "CONTENT", calls, self.thought)])
        whole = self.chat_format.render(messages, {}, THINKING | {"add_generation_prompt": False})
        assert whole.startswith(prompt)
        return reduce(str.removesuffix, self.family.ends, whole.removeprefix(prompt)).replace("CONTENT", content)

    def wander(self, turn, seed, words=()):
        """A random reply that the grammar allows, drawn to the markup and to `words` so that it ends."""
        matcher, draws, ids = self.matcher(turn), random.Random(seed), []
        weights = np.ones(self.vocabulary.vocab_size)
        weights[[*b'"}],<>/\n', *range(256, len(weights))]] = 40
        endings = ["</parameter>", "\n</parameter>", "</｜DSML｜parameter>", "<｜DSML｜tool_calls>", "</think>", " to="]
        syntax = CALL_SYNTAXES.get(self.family.parser)
        endings += [*words, "<tool_call>", "<function=edit>", *(syntax.openers if syntax else ())]
        endings += [syntax.delimiter, "<channel|>", "<|channel>thought", "call:"] if syntax and syntax.delimiter else []
        if syntax and (tags := syntax.tags):
            following = (tags.before_key, "".join(syntax.after_arguments), syntax.after_arguments[0])
            endings += [padding + tags.value_end + marker for marker in following for padding in ("", tags.padding)]
        while len(ids) < 50_000:
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0
            assert not matcher.is_error(), (self.tokenizer.decode(ids), matcher.get_error())
            # An open object ends only once its required keys have been drawn, so a long reply favours the words.
            choices = words if words and len(ids) > 1000 and draws.random() < 0.8 else endings
            step = self.tokenizer.encode(draws.choice(choices), add_special_tokens=False)
            if draws.random() > 0.3 or not allowed[step[0]] or matcher.validate_tokens(step) < len(step):
                step = draws.choices(range(len(weights)), (weights * allowed).tolist())
            if step == [self.vocabulary.eos_token]:
                return self.tokenizer.decode(ids)
            assert matcher.consume_tokens(step), matcher.get_error()
            ids += step
        raise AssertionError(f"no end to {self.tokenizer.decode(ids)!r}")


def loaded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]
