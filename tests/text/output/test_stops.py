import re
from random import Random

import pytest

from kt_service.common.errors import RequestError
from kt_service.common.records import SamplingParams
from kt_service.text.output import stop_regex
from kt_service.text.output.completion import StopScanner

PATTERNS = [
    *(
        "ab",
        "a+b",
        "a|ab",
        "(ab|b)+中",
        "a.{1,3}b",
        "[^a ]{2}",
        r"\s\w*?\n",
        "(?i)AB",
        "(?s:a.)b",
        "(a*)*中",
        "a(){3}b",
    ),
    *("^a", "(?m)^b", "(?m)a$", r"\bab\b", r"a\B", r"(?a)\b中?b", "(?x) b \\  a # ( [\n"),
    *(r"(?a)(a\W)", r"(?a)\W\W|ab", r"a\141(?#[)b", "a{e}|[[:b:]]|b中", r"(?P<name>a)\N{SPACE}"),
]


def scanned(text, size, **params):
    scanner, passed = StopScanner(SamplingParams(**params)), ""
    for start in range(0, len(text), size):
        passed += scanner.add(text[start : start + size])
        if scanner.matched:
            return passed, scanner.matched
    return passed + scanner.flush(), scanner.matched


def texts():
    random = Random(0)
    return ["".join(random.choices("aabb 中\n", k=random.randint(1, 12))) for _ in range(120)]


@pytest.mark.filterwarnings("ignore:Possible nested set")
@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_pattern_stops_at_the_longest_of_the_matches_that_end_first(pattern):
    flags, body = re.fullmatch(r"(?s)(\(\?\w\))?(.*)", pattern).groups("")
    stopped = 0
    for text in texts():
        searches = (re.search(f"{flags}(?:{body})(?=(?s:.){{{rest}}}\\Z)", text) for rest in range(len(text), -1, -1))
        match = next(filter(None, searches), None)
        expected = (text[: match.start()], match[0]) if match else (text, None)
        assert {scanned(text, size, stop_regex=[pattern]) for size in (1, 3, 99)} == {expected}
        stopped += bool(match)
    assert 0 < stopped < len(texts())


@pytest.mark.parametrize("params", [{"stop_regex": [r"ab\b", "b"]}, {"stop": ["b"], "stop_regex": [r"ab\b"]}])
def test_a_stop_that_is_certain_beats_one_that_hangs_on_the_next_character(params):
    assert {scanned("ab ", size, **params) for size in (1, 2, 3)} == {("a", "b")}


def test_only_what_may_become_a_match_is_held_back():
    scanner = StopScanner(SamplingParams(stop_regex=[r"<\d+>"]))
    assert list(map(scanner.add, ["a<1", "2", "x<", "3>b"])) == ["a", "", "<12x", ""]
    assert scanner.matched == "<3>"


def test_a_lazy_repeat_holds_back_no_more_than_a_greedy_one():
    scanner = StopScanner(SamplingParams(stop_regex=["<.*?END"]))
    assert list(map(scanner.add, ["a<b", "\nc", "d"])) == ["a", "<b\nc", "d"]


@pytest.mark.parametrize("pattern", [r"ab$", r"ab\b", r"ab\b$", r"(?m)ab$"])
def test_the_end_of_the_output_decides_a_match(pattern):
    assert scanned("cab", 1, stop_regex=[pattern]) == ("c", "ab")


def test_a_match_that_came_too_early_to_stop_does_not_stop_later():
    scanner = StopScanner(SamplingParams(stop_regex=["ab", r"c\b"]))
    assert scanner.add("ab", may_stop=False) + scanner.add(" c ") == "ab "
    assert scanner.matched == "c"


def test_a_long_window_costs_one_call_for_a_character_and_one_for_a_piece(monkeypatch):
    lengths, spend = [], stop_regex._Budget.spend

    def counted(budget, search, text, *rest, **options):
        lengths.append(len(text))
        budget.debt = 0  # however slow the machine is
        return spend(budget, search, text, *rest, **options)

    monkeypatch.setattr(stop_regex._Budget, "spend", counted)
    text = "An END.\n" * 1000 + "END OF TEXT"
    assert scanned(text, 4, stop_regex=["(?s).{0,240}END OF TEXT"]) == (text[:-251], text[-251:])
    assert len(lengths) < 1.3 * len(text) and max(lengths) < 300


@pytest.mark.parametrize("pattern", ["(a+)+b", "(a|aa)+b"])
def test_backtracking_that_only_delays_the_text_changes_no_result(pattern):
    assert scanned("a" * 300 + "!", 4, stop_regex=[pattern]) == ("a" * 300 + "!", None)


def test_a_search_that_would_never_end_fails_its_request():
    with pytest.raises(RequestError, match="stop_regex: takes too long"):
        scanned("a" * 300, 300, stop_regex=["b(a|aa)+"])


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("a{99999999}", "repeats written out"),
        ("((a{30}){30}){30}", "repeats written out"),
        ("(" * 30 + "a" + ")+" * 30, "repeats written out"),
        ("(?x) # [\n a {99999999} # ]", "repeats written out"),
        *((pattern, "not supported") for pattern in ("(?<=a)b", "(?>a)", "a++", "(?P<a>b)(?P=a)", "(a)?(?(1)b|c)")),
        *((pattern, "empty text") for pattern in (r"\b", "a|$", "(a?){3}")),
        ("a(?R)", "unknown extension"),
    ],
)
def test_what_is_refused(pattern, cause):
    with pytest.raises(RequestError, match=cause):
        stop_regex.compiled((pattern,))


def test_requests_share_their_compiled_patterns():
    first, second = (stop_regex.RegexSearch(["a+b", "c"]) for _ in range(2))
    assert first._patterns is second._patterns
