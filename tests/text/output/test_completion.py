from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kt_service.common.errors import ServiceError
from kt_service.common.records import EngineOutput, Request, SamplingParams
from kt_service.text.output.completion import CompletionBuilder, join, one_by_one
from tests.support.checkpoints import EOS
from tests.text.replies import THOUGHT


def stream(tokenizer, token_ids, stops=(), per_update=1, finish_reason="length", **params):
    builder = CompletionBuilder(Request("a", [65], SamplingParams(stop=stops, **params)), tokenizer)
    for start in range(0, len(token_ids), per_update):
        batch = list(token_ids[start : start + per_update])
        ending = finish_reason if start + per_update >= len(token_ids) else None
        scores = {"logprobs": [-float(token) for token in batch], "alternatives": [[(token, 0.0)] for token in batch]}
        piece = builder.add(EngineOutput("a", batch, **scores, finish_reason=ending))
        yield piece
        if piece.finish_reason:
            return


@settings(deadline=None)
@given(st.text("ab中", min_size=1), st.lists(st.text("ab中", min_size=1, max_size=4), max_size=3), st.integers(1, 5))
def test_the_text_ends_at_the_first_stop_to_complete_wherever_updates_fall(byte_tokenizer, text, stops, per_update):
    ends = [text.find(stop) + len(stop) for stop in stops if stop in text]
    produced = text[: min(ends, default=len(text))]
    kept = produced[: min((produced.find(stop) for stop in stops if stop in produced), default=len(text))]

    whole = join(list(stream(byte_tokenizer, text.encode(), stops, per_update)))

    assert whole.text == kept
    assert whole.text + (whole.matched_stop or "") == produced
    assert bytes(whole.token_ids) == produced.encode()
    assert whole.logprobs == [-token_id for token_id in whole.token_ids]
    assert whole.finish_reason == ("stop" if ends else "length")


@settings(deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from([b"a", b"b", b" ", "中".encode(), b"\xe4\xb8", [EOS]]), min_size=1, max_size=12),
    st.lists(st.text("ab中\ufffd", min_size=1, max_size=3), max_size=2),
    st.fixed_dictionaries(
        {
            "stop_regex": st.lists(st.sampled_from(["a中+b", r"ab\b", "b.?中", r"\s\S"]), max_size=2),
            "keep_stop": st.booleans(),
            "skip_special_tokens": st.booleans(),
            "min_tokens": st.integers(0, 4),
            "finish_reason": st.sampled_from(["stop", "length", "abort"]),
        }
    ),
)
def test_the_joined_stream_equals_the_result_of_one_update_in_every_field(byte_tokenizer, parts, stops, params):
    token_ids = [token_id for part in parts for token_id in part]
    [plain] = stream(byte_tokenizer, token_ids, stops, len(token_ids), **params)
    assert len(plain.token_ids) == len(plain.logprobs) == len(plain.alternatives) == len(plain.text_offsets)
    for per_update in (1, 2, 5):
        assert join(list(stream(byte_tokenizer, token_ids, stops, per_update, **params))) == plain


@pytest.mark.parametrize("stop", [{"stops": ["ab"]}, {"stop_regex": ["ab"]}])
@pytest.mark.parametrize(("min_tokens", "text"), [(1, ""), (2, "ab-"), (4, "ab-"), (5, "ab-ab-")])
def test_a_stop_counts_only_if_it_ends_after_min_tokens(byte_tokenizer, stop, min_tokens, text):
    assert join(list(stream(byte_tokenizer, b"ab-ab-", min_tokens=min_tokens, **stop))).text == text


def test_keep_stop_shows_a_stop_of_any_kind(byte_tokenizer):
    for stop in ({"stops": ["b!"]}, {"stop_regex": [r"b\W"]}, {"finish_reason": "stop"}):
        assert join(list(stream(byte_tokenizer, b"ab!", keep_stop=True, **stop))).text == "ab!"


def test_only_what_may_become_a_stop_is_held_back(byte_tokenizer):
    assert [piece.text for piece in stream(byte_tokenizer, b"xabxab", ["abc"])] == ["x", "", "", "abx", "", "ab"]


def test_a_stop_token_is_counted_but_not_shown(byte_tokenizer):
    whole = join(list(stream(byte_tokenizer, b"ab!", ["b!"], finish_reason="stop")))
    assert (whole.text, whole.token_ids, whole.matched_stop) == ("ab", [97, 98, 33], 33)


def test_without_a_tokenizer_there_are_only_ids():
    whole = join(list(stream(None, b"ab")))
    assert (whole.text, whole.token_ids, whole.finish_reason) == ("", [97, 98], "length")


def test_an_output_in_parts_has_its_prompts_scores_first_and_its_end_last():
    prompt, version = {"prompt_logprobs": [None], "cached_tokens": 3}, {"weight_version": "v"}
    whole = EngineOutput("a", [7, 8], [-1.0, -2.0], finish_reason="stop", **prompt, **version)
    assert list(one_by_one(whole)) == [
        EngineOutput("a", [7], [-1.0], **prompt, **version),
        EngineOutput("a", [8], [-2.0], finish_reason="stop", **version),
    ]
    assert list(one_by_one(failed := EngineOutput("a", finish_reason="error", error="why"))) == [failed]


def test_a_failed_request_raises():
    builder = CompletionBuilder(Request("a", [65], SamplingParams()), None)
    with pytest.raises(ServiceError, match="not finite"):
        builder.add(EngineOutput("a", finish_reason="error", error="logits are not finite"))


@pytest.mark.parametrize("stop", ["\n", "<", "Yes", "final"])
def test_a_stop_in_the_reasoning_or_its_markup_is_passed_over_in_every_syntax(model, stop):
    turn, answer = model.turn([]), f"So.{stop}Not this."
    request = Request("a", [65], SamplingParams(stop=[stop]), shown_tokens=model.chat_format.shown_tokens(turn))
    builder = CompletionBuilder(
        replace(request, answer_finder=lambda: model.chat_format.parser(turn).split), model.tokenizer
    )
    token_ids = model.tokenizer.encode(model.written(answer), add_special_tokens=False)
    whole = builder.add(EngineOutput("a", token_ids, finish_reason="length"))
    assert (whole.finish_reason, whole.matched_stop) == ("stop", stop)
    assert model.parse([whole.text], turn)[:2] == (THOUGHT if model.family.thought else "", "So.")
