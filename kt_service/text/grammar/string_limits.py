"""What a schema's pattern, format and lengths allow of a string, where no JSON grammar does it for us."""

import re

from kt_service.text.grammar.lark import ANY_TEXT, pattern

PATTERN_PIECE = re.compile(r"(?s)\\.|\[(?:\\.|[^\]\\])*\]?|\(\?<?[=!]|.")
SET_OPERATOR = re.compile(r"(?<=&)&|(?<=~)~")  # in a class, Rust takes the pair for one
LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")

DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
TIME = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?"
OFFSET = r"([zZ]|[+-]\d\d:\d\d)"
BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
# The formats that llguidance knows in JSON, and their outlines for a string that is written without quotes.
FORMATS = {
    "date": DATE,
    "date-time": f"{DATE}[tT]{TIME}{OFFSET}",
    "email": r"[^\s@]+@[^\s@]+",
    "hostname": r"[a-zA-Z\d.-]+",
    "ipv4": rf"({BYTE}\.){{3}}{BYTE}",
    "ipv6": r"[\da-fA-F:.]{2,45}",
    "uuid": r"[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}",
}
# pydantic and zod mean more by these than llguidance allows, such as `10:15:00`, `PT1.5S` or a URL in Japanese.
WIDER_FORMATS = {
    "time": f"{TIME}{OFFSET}?",
    "duration": r"-?P((\d+[YMWD]){1,4}|(\d+[YMWD]){0,4}T(\d+(\.\d+)?[HMS]){1,3})",
    "uri": r'[a-zA-Z][a-zA-Z\d+.-]*:[^\x00-\x20"<>\\]*',
}


def has_lookaround(source: str) -> bool:
    return any(piece in LOOKAROUNDS for piece in PATTERN_PIECE.findall(source))


def alternatives(source: str) -> list[str]:
    """Those of a pattern's top level, without their lookarounds. llguidance has none, and they only narrow a match."""
    found: list[list[str]] = [[]]
    groups: list[str] = []
    skipping = 0  # of those groups, the ones that are lookarounds
    for piece in PATTERN_PIECE.findall(source):
        if piece == "(" or piece in LOOKAROUNDS:
            groups.append(piece)
            skipping += piece != "("
        if piece == "|" and not groups:
            found.append([])
        elif not skipping:
            found[-1].append(SET_OPERATOR.sub(r"\\\g<0>", piece) if piece.startswith("[") else piece)
        if piece == ")" and groups:
            skipping -= groups.pop() != "("
    return ["".join(pieces) for pieces in found]


def containing(source: str) -> str:
    """A terminal's expression for the texts in which a schema's pattern finds a match."""
    options = []
    for option in alternatives(source):
        pieces = PATTERN_PIECE.findall(option)
        begins, ends = pieces[:1] == ["^"], pieces[-1:] == ["$"]
        inner = pattern(f"({option[begins : len(option) - ends]})", "dw")
        options.append(f"{'' if begins else ANY_TEXT} {inner} {'' if ends else ANY_TEXT}")
    return f"({' | '.join(options)})"


def limit_on_text(keyword: str, value: object) -> str:
    """A terminal's expression for the texts that one keyword allows."""
    match keyword:
        case "pattern":
            return containing(str(value))
        case "format":
            return pattern(FORMATS[str(value)], "d")
        case "minLength":
            return pattern(f"(?s:.{{{value},}})")
    return pattern(f"(?s:.{{0,{value}}})")
