"""Grammars, penalties and scores from admission through the engine core, on random weights."""

import json
import os
import re
import signal
from contextlib import closing
from dataclasses import replace

import jsonschema
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from kt_service.common.records import SamplingParams
from kt_service.text.admission import Admission
from kt_service.text.grammar import matchers
from kt_service.text.output.completion import CompletionBuilder
from kt_service.text.tokenizer.tokenizer import load_tokenizer
from tests.support.checkpoints import EOS, write_random_checkpoint
from tests.support.loops import complete, running_loop
from tests.support.processes import is_gone, wait_until

PROMPT = list(b"The tide went out.")
SCHEMA = {
    "type": "object",
    "properties": {"id": {"type": "integer", "minimum": 10, "maximum": 99}, "中": {"type": "string", "maxLength": 3}},
    "required": ["id", "中"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}
# The outputs of these two outgrow the cache together.
PATTERN = r"[a-f]{90}-\d{8}é"
NESTED = 'root ::= "("{50} inner ")"{50}\ninner ::= "(" inner ")" | "x"'
AMBIGUOUS = f'root ::= {"root " * 30} | "a" | ""'  # each mask takes longer than the one before


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_random_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe")


@pytest.fixture(scope="module")
def tokenizer_folder(tmp_path_factory):
    """Its ids run the other way than those of the model's own tokenizer, so a grammar that used those would fail."""
    folder = write_random_checkpoint(tmp_path_factory.mktemp("tokenizer"), "qwen3_moe")
    saved = json.loads((folder / "tokenizer.json").read_text())
    saved["model"]["vocab"] = {piece: 255 - byte for piece, byte in saved["model"]["vocab"].items()}
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    return folder


@pytest.fixture(scope="module")
def core(folder, tokenizer_folder):
    with running_loop(
        folder, tokenizer_path=str(tokenizer_folder), max_total_tokens=192, chunked_prefill_size=16
    ) as core:
        yield core


@pytest.fixture(params=[False, True], ids=["in turn", "overlapped"])
def overlaps(request, core, monkeypatch):
    monkeypatch.setattr(core.runner, "overlaps", request.param)


@pytest.fixture(scope="module")
def admission(core, tokenizer_folder):
    with closing(Admission(load_tokenizer(tokenizer_folder), core.info)) as admission:
        yield admission


@pytest.fixture(scope="module")
def ask(admission):
    return lambda prompt=PROMPT, **params: admission.admit(
        prompt, SamplingParams(**{"max_tokens": 60, "seed": 1} | params)
    )


@pytest.fixture(scope="module")
def text_of(admission):
    return lambda request, whole: CompletionBuilder(request, admission.tokenizer).add(whole).text


def workers(core):
    process, *_ = core.matchers.source._started
    return [child.pid for child in psutil.Process(process.pid).children() if not is_gone(child.pid)]


def step_until(core, condition):
    outputs = []
    while not condition(outputs):
        assert not core.idle
        outputs += core.step()
    return outputs


def has_ended(request):
    return lambda outputs: any(output.id == request.id and output.finish_reason for output in outputs)


def test_a_mixed_batch_keeps_each_constraint_through_pre_emption(core, overlaps, ask, text_of, monkeypatch):
    def compiled(grammar):  # or the others could end before its request starts
        wait_until((matcher := matchers.Matcher(core.matchers, grammar)).is_ready)
        return matcher

    monkeypatch.setattr(core.matchers, "open", compiled)
    requests = [
        ask(max_tokens=40, ignore_eos=True, temperature=1000),
        ask(json_schema=SCHEMA),
        ask(regex=PATTERN, max_tokens=120, logit_bias={EOS: 100}, top_p=0.5),
        ask(ebnf=NESTED, max_tokens=120, logit_bias={255 - ord("x"): 100}, temperature=0),
        ask(max_tokens=30, logit_bias=dict.fromkeys(range(6), 100), repetition_penalty=100),
        ask(regex="[a-z]+", min_tokens=25, logit_bias={EOS: 100}),
    ]
    [alone] = complete(core, requests[0])
    preemptions = core.stats().preemptions
    plain, *_, penalised, _ = wholes = complete(core, *requests)
    _, document, code, brackets, _, word = map(text_of, requests, wholes)

    assert core.stats().preemptions > preemptions
    assert plain.token_ids == alone.token_ids
    jsonschema.validate(json.loads(document), SCHEMA)
    assert re.fullmatch(PATTERN, code) and re.fullmatch("[a-z]{25}", word) and brackets == "(" * 50 + "x" + ")" * 50
    assert {whole.finish_reason for whole in wholes if whole not in (plain, penalised)} == {"stop"}
    assert sorted(penalised.token_ids[:6]) == list(range(6))
    wait_until(lambda: not workers(core))


def test_a_grammar_is_cut_off_by_max_tokens_and_prolonged_by_ignore_eos(core, ask, text_of):
    requests = [
        ask(regex="a{9}", max_tokens=4),
        ask(regex="a+", max_tokens=5, ignore_eos=True, logit_bias={EOS: 100}),
        ask(regex="aa", ignore_eos=True),
    ]
    wholes = complete(core, *requests)
    assert list(map(text_of, requests, wholes)) == ["aaaa", "aaaaa", "aa"]
    assert [whole.finish_reason for whole in wholes] == ["length", "length", "stop"]


def test_a_marker_comes_only_where_a_grammar_names_it(core, admission, ask):
    marker, params = EOS + 1, SamplingParams(max_tokens=5, logit_bias={EOS + 1: 100})
    named = admission.admit_ids("prompt", admission.tokenize("hi"), params, None, f'start: <[{marker}]> "a"')
    by_id, as_text = complete(core, named, ask(regex=".*", max_tokens=5, logit_bias={marker: 100, 255 - 0xFF: 100}))
    assert by_id.token_ids == [marker, 255 - ord("a"), EOS]
    assert not {marker, 255 - 0xFF} & set(as_text.token_ids)


def test_a_slow_grammar_holds_up_nobody_and_fails_alone(core, overlaps, ask, monkeypatch):
    slow, other = ask(ebnf=AMBIGUOUS, max_tokens=140, min_tokens=140), ask(regex="a{5}")
    core.add(slow)
    step_until(core, lambda outputs: len(outputs) > 1)
    [matcher] = core.matchers.working
    step_until(core, lambda outputs: not matcher._is_quick)
    [worker] = workers(core)
    os.kill(worker, signal.SIGSTOP)
    try:
        core.add(other)
        assert step_until(core, has_ended(other))[-1].finish_reason == "stop"
        monkeypatch.setattr(matchers, "IDLE_PATIENCE", 0)
        assert "does not answer" in step_until(core, has_ended(slow))[-1].error
    finally:
        os.kill(worker, signal.SIGKILL)
    complete(core)


def test_a_grammar_that_fails_to_compile_in_the_runner_ends_only_its_request(core, overlaps, ask):
    broken, fine = complete(core, replace(ask(), grammar="start: /(/"), ask(regex="ab"))
    assert (broken.finish_reason, broken.token_ids, fine.finish_reason) == ("error", [], "stop")
    assert "unclosed group" in broken.error


def test_an_aborted_request_ends_its_worker(core, overlaps, ask):
    core.add(request := ask(regex="a{50}"))
    step_until(core, len)
    assert workers(core)
    core.abort(request.id)
    complete(core)
    wait_until(lambda: not workers(core))


def test_prompt_scores_match_transformers_in_float64(folder, core, overlaps, ask):
    prompt = PROMPT * 2  # three chunks
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64, experts_implementation="eager")
    with torch.no_grad():
        table = model(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
    [whole] = complete(core, ask(prompt, max_tokens=0, prompt_logprobs_from=0, top_logprobs=3))
    assert (whole.token_ids, whole.prompt_logprobs[0], whole.prompt_alternatives[0]) == ([], None, None)
    assert whole.prompt_logprobs[1:] == pytest.approx(table[range(len(table)), prompt[1:]].tolist(), abs=0.1)
    for row, alternatives in zip(table, whole.prompt_alternatives[1:], strict=True):
        tokens, scores = map(list, zip(*alternatives, strict=True))
        assert scores == pytest.approx(row[tokens].tolist(), abs=0.1)
        assert scores == pytest.approx(row.topk(3).values.tolist(), abs=0.1)
