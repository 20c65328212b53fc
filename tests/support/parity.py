"""The parity test: teacher-forced log-probabilities against transformers.

Our mean error against float32 is divided by that of transformers in BF16. The ratio must stay under a bound.
"""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM

from kt_service.common.records import Request, SamplingParams
from kt_service.runner.core.engine_core import EngineCore
from tests.support.checkpoints import COMMON
from tests.support.loops import complete, running_loop

REAL_BOUND = 1.25
RANDOM_BOUND = 1.5  # on small random models, two correct BF16 implementations differ by up to 1.3
LENGTHS = (2, 16, 17, 300, 63, 151)  # on both sides of the edges of pages, chunks and blocks of scored rows
MODES = ["prefill alone", "prefill batched", "decode alone", "decode batched"]

ON_GPU = {"device": "cuda", "gpu_memory": 24, "kt_num_gpu_experts": 0}
RUNNERS = {
    "cpu": pytest.param({}),
    "cuda-torch": pytest.param(ON_GPU | {"gpu_kernels": "torch"}, marks=pytest.mark.gpu),
    "cuda-triton": pytest.param(ON_GPU | {"gpu_kernels": "triton", "gpu_pull_share": 0}, marks=pytest.mark.gpu),
}
every_runner = pytest.mark.parametrize("runner", RUNNERS.values(), ids=RUNNERS)


@dataclass(frozen=True)
class Reference:
    texts: list[list[int]]
    exact: torch.Tensor  # of every token but each text's first, end to end
    bf16_error: float

    def ratio(self, loop: EngineCore, mode: str, adapter: str | None = None) -> float:
        error = (our_logprobs(loop, self.texts, mode, adapter) - self.exact).abs().mean().item()
        ratio = error / self.bf16_error
        print(f"{mode}, {len(self.exact)} tokens: error {error:.5f}, BF16 {self.bf16_error:.5f}, ratio {ratio:.2f}")
        return ratio


def random_texts(lengths=LENGTHS) -> list[list[int]]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(COMMON["vocab_size"], (n,), generator=generator).tolist() for n in lengths]


def load_transformers(folder: Path, dtype: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor]:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    return lambda ids: model(ids[None], use_cache=False).logits[0]


def make_reference(folder: Path, texts: list[list[int]], load=load_transformers) -> Reference:
    """`load` gives a function from a text's ids to its logits."""
    exact, rounded = (_logprobs(load(folder, dtype), texts) for dtype in (torch.float32, torch.bfloat16))
    return Reference(texts, exact, (rounded - exact).abs().mean().item())


def assert_parity(loop: EngineCore, reference: Reference, bound: float, modes=MODES) -> None:
    print(loop.info)
    calls = loop.experts.stats()["calls"]
    ratios = {mode: reference.ratio(loop, mode) for mode in modes}
    assert all(ratio <= bound for ratio in ratios.values()), ratios
    assert loop.experts.stats()["calls"] > calls
    assert any(isa in loop.info.expert_kernels for isa in ("avx2", "avx512", "amx"))


def check_family(folder: Path, reference: Reference, runner: dict, **options) -> None:
    with running_loop(folder, **{"chunked_prefill_size": 150} | runner | options) as loop:
        assert loop.info.device == runner.get("device", "cpu")
        assert_parity(loop, reference, RANDOM_BOUND)
        assert reference.ratio(loop, "mixed batched") <= RANDOM_BOUND


@contextmanager
def interpreted_kernels():
    """A CPU runner that starts and runs inside it uses the Triton backend. Each launch takes milliseconds."""
    from kt_service.runner.kernels.gpu.backend import TritonBackend
    from tests.runner.kernels.triton_harness import interpreted

    with interpreted(), patch("kt_service.runner.worker.start.choose_backend", lambda device, _: TritonBackend(device)):
        yield


def check_interpreted(folder: Path, reference: Reference, modes=("prefill batched", "decode batched"), **options):
    """Parity on interpreted Triton kernels. Keep the texts short: a decode takes a step for each token."""
    options = {"device": "cpu", "max_total_tokens": 1024, "max_running_requests": 8} | options
    with interpreted_kernels(), running_loop(folder, **options) as loop:
        assert loop.info.dense_kernels == "triton"
        ratios = {mode: reference.ratio(loop, mode) for mode in modes}
    assert all(ratio <= RANDOM_BOUND for ratio in ratios.values()), ratios


def our_logprobs(loop: EngineCore, texts: list[list[int]], mode: str, adapter: str | None = None) -> torch.Tensor:
    phase, grouping = mode.split()
    score = {"prefill": _prefill, "decode": _decode, "mixed": _mixed}[phase]
    batches = {"alone": [[text] for text in texts], "batched": [texts]}[grouping]
    return torch.tensor([logprob for batch in batches for logprob in score(loop, batch, adapter)])


def _prefill(loop: EngineCore, texts: list[list[int]], adapter: str | None) -> list[float]:
    params = SamplingParams(max_tokens=0, prompt_logprobs_from=1)
    wholes = complete(loop, *(Request(str(number), text, params, adapter) for number, text in enumerate(texts)))
    return [logprob for whole in wholes for logprob in whole.prompt_logprobs]


def _decode(loop: EngineCore, texts: list[list[int]], adapter: str | None) -> list[float]:
    return _continue(loop, texts, [1] * len(texts), adapter)


def _mixed(loop: EngineCore, texts: list[list[int]], adapter: str | None) -> list[float]:
    """Each text's end is decoded from what its prefill left in the caches, beside the prompts of the others."""
    with patch.object(loop.runner, "launch", wraps=loop.runner.launch) as launch:
        logprobs = _continue(loop, texts, [max(1, len(text) * 7 // 8) for text in texts], adapter)
    kinds = [{chunk.start < chunk.sequence.prompt_length for chunk in call.args[0]} for call in launch.call_args_list]
    assert {True, False} in kinds or loop.runner.executors.switch.point, "no step held both a prompt and a decode"
    return logprobs


def _continue(loop: EngineCore, texts: list[list[int]], lengths: list[int], adapter: str | None) -> list[float]:
    """Generates each text from a prompt of that length, with the sampler made to pick the text's next token."""

    def force(logits, sequences, kernels):
        return torch.tensor([texts[int(s.id)][len(s.token_ids)] for s in sequences], device=logits.device)

    params = partial(SamplingParams, ignore_eos=True, logprobs=True, prompt_logprobs_from=1)
    requests = [
        Request(str(number), text[:length], params(max_tokens=len(text) - length), adapter)
        for number, (text, length) in enumerate(zip(texts, lengths, strict=True))
    ]
    with patch("kt_service.runner.worker.outputs.sample", force):
        shortest_first = sorted(requests, key=lambda request: len(request.prompt_ids))  # so that they decode early
        wholes = sorted(complete(loop, *shortest_first), key=lambda whole: int(whole.id))
    assert [request.prompt_ids + whole.token_ids for request, whole in zip(requests, wholes, strict=True)] == texts
    return [logprob for whole in wholes for logprob in whole.prompt_logprobs + whole.logprobs]


@torch.inference_mode()
def _logprobs(logits_of, texts: list[list[int]]) -> torch.Tensor:
    scores = []
    for ids in map(torch.tensor, texts):
        scores.append(logits_of(ids)[:-1].float().log_softmax(-1).gather(1, ids[1:, None])[:, 0])
    return torch.cat(scores)
