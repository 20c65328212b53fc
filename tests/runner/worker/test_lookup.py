from random import Random
from types import SimpleNamespace

import pytest
import torch

from kt_service.common.records import Request, SamplingParams
from kt_service.runner.scheduler.sequence import Chunk, Sequence
from kt_service.runner.worker.drafting.lookup import LookupDrafter

BATCH = SimpleNamespace(token_ids=torch.zeros(0))


def decoding(text, output):
    sequence = Sequence(Request("", list(text), SamplingParams(max_tokens=None)), 10_000)
    sequence.token_ids += output
    return sequence


def drafts_for(drafter, sequences, depth=4, sampled=None, min_chance=0.0):
    ends = [len(sequence.token_ids) for sequence in sequences]
    chunks = [
        Chunk(s, end - 1, end, range(0), True, (), depth, min_chance) for s, end in zip(sequences, ends, strict=True)
    ]
    return drafter.propose(chunks, BATCH, sampled, None).tolist()


@pytest.mark.parametrize(
    ("text", "output", "expected"),
    [
        (b"abcX1234 bcY5678 ab", b"c", b"X123"),  # the longest match
        (b"bcX1234 bcY5678 ab", b"c", b"Y567"),  # and of those the latest
        (b"xyxyx", b"y", b"xyxy"),
        (b"abc", b"d", [-1] * 4),
    ],
)
def test_drafts_are_what_followed_the_best_match(text, output, expected):
    assert drafts_for(LookupDrafter(), [decoding(text, list(output))]) == [list(expected)]


def test_a_copy_goes_on_after_an_edit():
    drafter, sequence = LookupDrafter(), decoding(b"let total = old(1); g(2); h(3);\n", [])
    for token in b"let total = renewed(":
        sequence.token_ids.append(token)
        [drafts] = drafts_for(drafter, [sequence])
    assert bytes(drafts) == b"1); "


def test_drafts_follow_the_step_under_way_or_are_dropped():
    text = b"0123456789abcdefghijk 01"
    sequences = [decoding(text, [*b"2", -row]) for row in (3, 1, 2)] + [decoding(text, list(b"2"))]
    for sequence in sequences[:3]:
        sequence.slack = 2
    sampled = torch.tensor([[*b"3", -1, -1], [*b"3X", -1], [*b"345"]])
    assert drafts_for(LookupDrafter(), sequences, 3, sampled) == [[*b"678"], [*b"456"], [-1] * 3, [*b"345"]]


def test_it_learns_what_matches_are_worth_without_drafting():
    random = Random(0)
    text = random.choices(range(4), k=2000)
    chances = {}
    for name, output in {"copied": text[:300], "new": random.choices(range(4), k=300)}.items():
        drafter, sequence = LookupDrafter(), decoding(text, [])
        for token in output:
            sequence.token_ids.append(token)
            chances[name] = drafter.chances(sequence, 3)
        assert (drafts_for(drafter, [sequence], 3, min_chance=0.6) == [[-1] * 3]) == (name == "new")
    assert chances["copied"][2] > 0.95 and chances["new"][0] == pytest.approx(0.25, abs=0.2)
