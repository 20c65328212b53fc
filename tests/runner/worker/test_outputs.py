"""From a step's logits to its tokens and scores, with no model."""

from random import Random
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import (
    MinNewTokensLengthLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    SequenceBiasLogitsProcessor,
)

from kt_service.common.records import Request, SamplingParams
from kt_service.runner.kernels.torch_backend import TorchBackend
from kt_service.runner.offload.stream import open_stream
from kt_service.runner.scheduler.sequence import Sequence
from kt_service.runner.worker.logits_processor import LogitsProcessor, process_logits
from kt_service.runner.worker.memory import SCORED_TOKENS
from kt_service.runner.worker.outputs import Outputs, sample

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])

VOCABULARY = 37
EOS = 36
PROMPT = [3, 5, 5, 8]


def sequence(prompt=PROMPT, **params):
    made = Sequence(request := Request("id", prompt, SamplingParams(**params)), context_length=1000)
    made.logits_processor = LogitsProcessor.of(request, [EOS], open_matcher=None)
    return made


def random_logits(rows, device, seed=0):
    return 3 * torch.randn(rows, VOCABULARY, generator=torch.Generator().manual_seed(seed)).to(device)


def outputs_of(sequences, logits):
    chunks = [one.next_chunk(1000) for one in sequences]
    return Outputs(chunks, lambda rows: logits[rows], open_stream(logits.device), TorchBackend(logits.device))


def steered_in_float64(logits, one, drafts):
    """By transformers' processors, and by OpenAI's formula for the two penalties that transformers lacks."""
    params, token_ids, scores = one.params, torch.tensor([one.token_ids + drafts]), logits[None].double().cpu()
    if params.logit_bias:
        biases = {(token,): float(bias) for token, bias in params.logit_bias.items()}
        scores = SequenceBiasLogitsProcessor(biases)(token_ids, scores)
    recent = (
        token_ids if params.repeat_last_n == -1 else token_ids[:, max(0, token_ids.numel() - params.repeat_last_n) :]
    )
    scores = RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty))(recent, scores)
    counts = token_ids[0, one.prompt_length :].bincount(minlength=VOCABULARY).double()
    scores = scores - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)
    ends = [*params.stop_token_ids, *[EOS] * (not params.ignore_eos)]
    return MinNewTokensLengthLogitsProcessor(one.prompt_length, params.min_tokens, ends)(token_ids, scores)[0]


@pytest.mark.parametrize("depth", [0, 1, 5])
def test_bias_penalties_and_min_tokens_match_transformers_in_a_mixed_batch(device, depth):
    settings = [
        {"repetition_penalty": 1.7},
        *({"repetition_penalty": 1.7, "repeat_last_n": n, "presence_penalty": 0.3} for n in (0, 1, 3, 9)),
        {},
        {"frequency_penalty": 0.6},
        {"presence_penalty": -1.1},
        {"logit_bias": {5: -100, 1: 2.5}},
        {"min_tokens": 4, "stop_token_ids": [2]},
        {"min_tokens": 7, "stop_token_ids": [2], "ignore_eos": True},
        {
            "repetition_penalty": 0.5,
            "frequency_penalty": -2,
            "presence_penalty": 2,
            "logit_bias": {5: 4},
            "min_tokens": 1,
        },
    ]
    sequences = [sequence(**params) for params in settings]
    random = Random(depth)
    for step in range(20):
        batch = [one for row, one in enumerate(sequences) if (row + step) % 5]  # each sits some steps out
        present = [random.choices(range(7), k=random.randint(0, depth)) for _ in batch]
        drafts = [tokens + [-1] * (depth - len(tokens)) for tokens in present]
        logits = random_logits(len(batch) * (1 + depth), device, seed=step)
        processed = process_logits(logits, batch, drafts if depth else None).double().cpu()
        for place, (one, tokens) in enumerate(zip(batch, present, strict=True)):
            for count in range(1 + len(tokens)):
                row = place * (1 + depth) + count
                expected = steered_in_float64(logits[row], one, tokens[:count])
                torch.testing.assert_close(processed[row], expected, rtol=1e-6, atol=1e-5)
            assert drafts[place][: len(tokens)] == tokens
            one.token_ids += [*tokens[: random.randint(0, len(tokens))], random.randrange(7)]


def test_the_requests_of_a_call_share_their_bias_on_the_device(device):
    bias = {5: 1.0}
    first, second, other = (sequence(logit_bias=one) for one in (bias, bias, {6: 1.0}))
    assert first.logits_processor.bias is second.logits_processor.bias
    assert process_logits(torch.zeros(3, VOCABULARY, device=device), [first, second, other]).argmax(-1).tolist() == [
        5,
        5,
        6,
    ]


def test_top_p_0_keeps_only_the_likeliest_token(device):
    logits = random_logits(50, device)
    sequences = [sequence(top_p=0, temperature=9) for _ in logits]
    assert torch.equal(sample(logits, sequences, TorchBackend(logits.device)), logits.argmax(-1))


def test_min_tokens_yields_if_every_token_is_a_stop(device):
    logits = random_logits(1, device)
    assert torch.equal(process_logits(logits, [sequence(min_tokens=3, stop_token_ids=range(VOCABULARY))]), logits)


def test_scores_are_those_of_the_models_own_distribution(device):
    long_prompt = [position * 7 % VOCABULARY for position in range(SCORED_TOKENS + 9)]
    sequences = [
        sequence(logprobs=True, top_logprobs=2, logit_bias={9: 100}, temperature=3, repetition_penalty=2),
        sequence(long_prompt, max_tokens=0, prompt_logprobs_from=0, top_logprobs=3, logprobs_of=[4]),
        sequence(logprobs=True, temperature=0),
        sequence(logprobs=True, logprobs_of=[7, 0, 7], prompt_logprobs_from=2),
        sequence(logprobs=True, top_logprobs=VOCABULARY, logprobs_of=[1]),
    ]
    lengths = [one.prompt_length for one in sequences]
    logits = random_logits(sum(lengths), device)
    tables = logits.double().cpu().log_softmax(-1).split(lengths)
    results = outputs_of(sequences, logits).wait()

    def check(row, params, token, logprob, alternatives):
        assert logprob == pytest.approx(row[token].item(), abs=1e-5)
        wanted = [*row.argsort(descending=True)[: params.top_logprobs].tolist(), *params.logprobs_of]
        assert [token for token, _ in alternatives] == wanted
        assert [score for _, score in alternatives] == pytest.approx(row[wanted].tolist(), abs=1e-5)

    for one, table, result in zip(sequences, tables, results, strict=True):
        first = one.params.prompt_logprobs_from
        positions = [] if first is None else range(max(first, 1), one.prompt_length)
        for position, *scores in zip(positions, result.prompt_logprobs, result.prompt_alternatives, strict=True):
            check(table[position - 1], one.params, one.token_ids[position], *scores)
        if one.params.max_tokens:
            check(table[-1], one.params, *result.tokens, *result.logprobs, *result.alternatives or [[]])
    assert [result.tokens for result in results[:3]] == [[9], [], [tables[2][-1].argmax()]]


class Operations(TorchDispatchMode):
    """The names of those that touch a whole row of logits."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if any(isinstance(argument, torch.Tensor) and VOCABULARY in argument.shape for argument in arguments):
            self.names.append(operation.overloadpacket.__name__)
        return operation(*arguments, **options or {})


@pytest.mark.parametrize("params", [{"temperature": 0}, {"temperature": 0.7, "top_p": 0.9}])
def test_a_plain_request_costs_only_its_draw_and_the_check_for_finite_logits(device, params):
    plain, logits = sequence([1], **params), random_logits(1, device)
    with Operations() as draw:
        sample(logits, [plain], TorchBackend(logits.device))
    with Operations() as step:
        outputs_of([plain], logits)
    assert plain.logits_processor is None
    assert step.names == ["index", *draw.names, "_log_softmax", "gather"]


@pytest.mark.parametrize("complete", [False, True])
def test_eos_waits_for_the_grammar_even_if_it_passes_for_text(device, complete):
    mask = (2**VOCABULARY - 1 | complete << VOCABULARY).to_bytes(8, "little")
    matcher = SimpleNamespace(next_mask=lambda: mask, masks_after=lambda drafts: [])
    one = sequence(stop_token_ids=[2])
    one.logits_processor = LogitsProcessor(one.request, [EOS], matcher)
    banned = process_logits(random_logits(1, device), [one])[0].isinf().nonzero().flatten().tolist()
    assert banned == ([] if complete else [EOS])
