"""A grammar's masks after drafts, against those of a second request that takes the same tokens one at a time."""

import json
import os
import signal
from contextlib import closing
from random import Random
from types import SimpleNamespace

import psutil
import pytest
import torch

from kt_service.common.records import Request, SamplingParams
from kt_service.runner.scheduler.sequence import Sequence
from kt_service.runner.worker.logits_processor import LogitsProcessor, process_logits
from kt_service.text.grammar.matchers import Matcher, WorkerSource
from tests.support.processes import is_gone, wait_until

VOCABULARY, EOS = 300, 299  # tokens below 255 are bytes
SCHEMA = {
    "type": "object",
    "properties": {"id": {"type": "integer"}, "tags": {"type": "array", "items": {"enum": ["on", "off", "é"]}}},
    "required": ["id", "tags"],
    "additionalProperties": False,
}
GRAMMARS = {
    "regex": r"start: /([a-c]{2,4}-\d)+/",
    "schema": "start: %json " + json.dumps(SCHEMA),
    "nested": 'start: "(" start ")" start | "x"',
    "lazy": 'start: (head "=" /[0-9]/)+\nhead[lazy]: /[ab<]*<a/',
    "marker": 'start: ("a" | <[280]> "bc")+ <[281]>',
}
AMBIGUOUS = f'start: {"start " * 30} | "a" | ""'  # each mask takes longer than the one before


@pytest.fixture(scope="module")
def owner():
    with closing(WorkerSource(size=VOCABULARY, seconds=20)) as source:
        yield SimpleNamespace(source=source, working=set(), max_working=100)


@pytest.fixture
def start(owner):
    def start(grammar, **params):
        request = Request("id", [1], SamplingParams(**params))
        return Sequence(request, 10_000, None, LogitsProcessor(request, [EOS], Matcher(owner, grammar)))

    yield start
    for matcher in list(owner.working):
        matcher.close()
    wait_until(lambda: not workers(owner))


def workers(owner):
    return [child.pid for child in psutil.Process(owner.source._started[0].pid).children() if not is_gone(child.pid)]


def allowed(sequence, drafts=()):
    """For each row that may be used."""
    wait_until(lambda: sequence.is_ready)
    logits = process_logits(torch.zeros(1 + len(drafts), VOCABULARY), [sequence], [drafts := list(drafts)])
    return [row.isfinite().nonzero().flatten().tolist() for row in logits[: 1 + [*drafts, -1].index(-1)]]


def output(sequence, tokens):
    sequence.token_ids += tokens
    sequence.logits_processor.take(list(tokens))


@pytest.mark.parametrize("name", GRAMMARS)
def test_each_row_has_the_mask_that_it_would_have_had_without_drafts(start, name):
    random, accepted = Random(0), 0
    for min_tokens in (0, 9, 30):
        plain, drafted = (start(GRAMMARS[name], min_tokens=min_tokens) for _ in range(2))
        masks, tokens = [], []
        while len(tokens) < 40 and EOS not in tokens:
            masks += allowed(plain)
            tokens.append(random.choice(masks[-1]))
            output(plain, tokens[-1:])
        done = 0
        while done < len(tokens):
            right = tokens[done:-1][: random.randint(0, 4)]
            others = [token for token in masks[done + len(right)] if token != tokens[done + len(right)]]
            wrong = [random.choice([*others[:4], -1, 254]), *random.choices(tokens, k=3)]
            rows = allowed(drafted, right + wrong)
            assert rows[: 1 + len(right)] == masks[done : done + 1 + len(right)]
            output(drafted, tokens[done : done + 1 + len(right)])
            done, accepted = done + 1 + len(right), accepted + len(right)
        assert drafted.logits_processor.error is None
    assert accepted > 5


def test_drafts_end_at_one_that_is_forbidden_or_missing(start):
    assert allowed(start('start: "abc"'), b"axc") == [[ord("a")], [ord("b")]]
    assert allowed(start('start: "abc"'), [ord("a"), -1, ord("c")]) == [[ord("a")], [ord("b")]]
    assert allowed(start('start: "a"'), [ord("a"), EOS, EOS]) == [[ord("a")], [EOS]]


@pytest.mark.parametrize("is_reached", [False, True])
def test_a_failure_after_a_draft_counts_only_if_the_output_goes_there(start, is_reached):
    sequence = start('start: "a" ("b" <[280]> never | "cd")\nnever: never')
    assert allowed(sequence) == [[ord("a")]]
    output(sequence, b"a")
    assert len(allowed(sequence, [ord("b"), 280, ord("a")])) < 3
    assert sequence.logits_processor.error is None
    output(sequence, [ord("b"), 280] if is_reached else b"c")
    rows = allowed(sequence, b"d")
    if is_reached:
        assert "the grammar failed" in sequence.logits_processor.error
    else:
        assert (rows, sequence.logits_processor.error) == ([[ord("d")]], None)


def test_a_worker_that_dies_over_drafts_is_replaced_and_holds_up_nobody_meanwhile(start, owner):
    sequence = start('start: "abcd"')
    allowed(sequence)
    output(sequence, b"a")
    matcher = sequence.logits_processor._matcher
    matcher.next_mask()
    os.kill(*workers(owner), signal.SIGKILL)
    assert matcher.masks_after(list(b"bc")) == []
    assert not sequence.is_ready
    output(sequence, b"b")
    assert (allowed(sequence), matcher.error) == ([[ord("c")]], None)


def test_a_slow_grammar_is_not_asked_about_drafts(start, owner):
    sequence = start(AMBIGUOUS)
    matcher, counts = sequence.logits_processor._matcher, []
    while not counts or matcher._is_quick:
        counts.append(len(allowed(sequence, b"a" * 16)))
        output(sequence, b"a" * counts[-1])
    assert counts[-1] == 1 and counts[-2] < 17 and matcher.error is None
