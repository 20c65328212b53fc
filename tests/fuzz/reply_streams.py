"""However a model garbles its markup, the stream joins to what the whole text gives, and no words are lost."""

from itertools import pairwise
from typing import get_args

from kt_service.text.chat.tools import read_tools
from kt_service.text.parsers import harmony
from kt_service.text.parsers.marked import MarkedParser
from kt_service.text.parsers.reply import Start, Turn
from kt_service.text.parsers.syntaxes import CALL_SYNTAXES, REASONING_SYNTAXES
from tests.fuzz.mutations import spliced

PROPERTIES = {"text": {"type": "string"}, "line": {"type": "integer"}, "note": {"type": ["string", "null", "number"]}}
TOOLS = read_tools(
    [{"function": {"name": name, "parameters": {"type": "object", "properties": PROPERTIES}}} for name in ("f", "f.2")]
)
ARGUMENTS = [{}, {"text": 'α\n"β\\ <', "line": -3}, {"note": None, "other": [{"γ": "}δ"}]}, {"note": "ε", "line": 1.5}]
NOISE = [*'{}[]"\\,:<> \n', "\n\n", "ζ", "\0", "🦊", "NaN", "1e999", "9" * 5000, "[" * 2000, '"id": "abc"', "f", "f.2"]
SYNTAXES = [*dict.fromkeys(CALL_SYNTAXES.values()), None]  # None is gpt-oss's
REASONINGS = [*dict.fromkeys(REASONING_SYNTAXES.values()), None]
HARMONY_REPLY = (
    "<|channel|>analysis<|message|>ηθ<|end|><|start|>assistant<|channel|>commentary<|message|>ικ<|end|>"
    '<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"text": "α}"}<|call|>'
)


def words_in(text):
    """Greek letters stand for what the model meant to say."""
    return sorted(letter for letter in text if "α" <= letter <= "ω")


def parse(parser, pieces):
    reasoning, content, calls = "", "", []
    for count, piece in enumerate(pieces, 1):
        reply = parser.add(piece, last=count == len(pieces))
        reasoning, content = reasoning + reply.reasoning, content + reply.content
        for call in reply.calls:
            calls += [[call.name, ""]] if call.name else []
            assert call.index == len(calls) - 1
            calls[-1][1] += call.arguments
    return reasoning, content, calls, parser.made_calls


class Target:
    def __init__(self, folder):
        pass

    def case(self, rng):
        syntax, thinking, inline = rng.choice(SYNTAXES), rng.choice(REASONINGS), rng.random() < 0.3
        turn = Turn(
            start=rng.choice(get_args(Start)),
            tools=TOOLS if rng.random() < 0.9 else {},
            answer_rule="ANSWER" if rng.random() < 0.1 else None,
        )
        if syntax:
            calls = [(rng.choice(list(TOOLS)), rng.choice(ARGUMENTS)) for _ in range(rng.randint(1, 3))]
            thought = [thinking.opener, "\nηθ\n", thinking.closer] if thinking else []
            text, markers = "".join([*thought, "\n\nικ \n", syntax.write(calls), "λ"]), [*thought, *syntax.markers()]
        else:
            text, markers = HARMONY_REPLY, [*harmony.MARKERS, " to=functions.", "final"]
        text = spliced(rng, text, rng.choice([NOISE, markers]))

        def new_parser():
            return MarkedParser(turn, thinking, syntax) if syntax else harmony.HarmonyParser(turn, inline)

        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 10, min(len(text), 300)])))
        reasoning, content, calls, is_whole = whole = parse(new_parser(), [text])
        assert parse(new_parser(), [text[a:b] for a, b in pairwise([0, *cuts, None])]) == whole, text
        assert all(name in turn.tools for name, _ in calls), text
        if syntax and not syntax.ids:  # headers and ids are dropped, whatever they hold
            assert words_in(reasoning + content + "".join(arguments for _, arguments in calls)) == words_in(text), text
        return "calls" if is_whole else "broken call" if calls else "text"
