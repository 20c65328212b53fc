"""The server and `LLM` over overlapped steps and long prefills, where many a step gives no update."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from kt_service import LLM, SamplingParams
from kt_service.common.settings import Settings
from kt_service.runner import process as runner_process
from tests.server.serving import ENDLESS, Server
from tests.support.processes import is_asleep, wait_until
from tests.support.simulated_gpu import simulated_gpu

OPTIONS = {"device": "cpu", "gpu_kernels": "triton", "kt_num_gpu_experts": 2, "kt_gpu_prefill_token_threshold": 100}
OPTIONS |= {"chunked_prefill_size": 64, "max_running_requests": 4, "context_length": 20_000, "max_total_tokens": 30_000}
PROMPTS = ["The tide", "went out, and the boats lay on their sides. " * 7, "Gulls came. " * 7, "A bell rang. " * 20]
ON_SIMULATED_GPU = """if True:
    from kt_service.cli.serve import main
    from kt_service.runner import process as runner_process
    runner_process._serve.__module__, runner_process._serve.__name__ = "tests.server.test_gpu_paths", "serve_simulated"
    main()
"""


def serve_simulated(on_ready, **arguments):
    with simulated_gpu():
        runner_process._serve(on_ready, **arguments)


@pytest.fixture(autouse=True)
def profiles(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture(scope="module")
def check_answers(tiny_model):
    """That the plain paths give each answer the same scores."""
    with LLM(tiny_model, device="cpu", context_length=1024) as plain:

        def check(answers):
            for prompt, (token_ids, logprobs) in zip(PROMPTS, answers, strict=True):
                scoring = SamplingParams(max_tokens=0, prompt_logprobs_from=len(prompt))
                expected = plain.generate([*prompt.encode(), *token_ids], scoring).prompt_logprobs
                errors = sorted(abs(ours - theirs) for ours, theirs in zip(logprobs, expected, strict=True))
                assert len(errors) == 8 and errors[-2] < 0.15  # rounding may give one token another expert

        yield check


@pytest.mark.long
def test_a_server_answers_and_then_sleeps(tiny_model, check_answers):
    def answer(prompt):
        sampling = {"max_new_tokens": 8, "temperature": 0, "ignore_eos": True}
        *_, last, _ = server.events("/generate", {"text": prompt, "sampling_params": sampling, "return_logprob": True})
        return last["output_ids"], [entry[0] for entry in last["meta_info"]["output_token_logprobs"]]

    flags = Settings(model="", **OPTIONS).as_flags()[:-2]
    with Server(tiny_model, *flags, launcher=("-c", ON_SIMULATED_GPU)) as server, ThreadPoolExecutor(4) as pool:
        with closing(server.ready().events("/generate", ENDLESS)) as endless:
            next(endless)
            check_answers(list(pool.map(answer, PROMPTS)))
        with server.http.stream("POST", "/generate", json={"text": "a" * 3000, "stream": True}):
            pass  # dropped in its long prefill
        wait_until(lambda: is_asleep(server.pids.values()))
        check_answers(list(map(answer, PROMPTS)))
        assert "CUDA graphs for batches" in server.output and "Traceback" not in server.output


def test_an_llm_answers_and_leaves_no_step_open(tiny_model, check_answers):
    greedy = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=True)
    with simulated_gpu(), LLM(tiny_model, **OPTIONS) as llm, ThreadPoolExecutor(4) as pool:
        with closing(llm.stream("a", SamplingParams(max_tokens=None, ignore_eos=True))) as endless:
            next(endless)
            answers = list(pool.map(lambda prompt: llm.generate(prompt, greedy), PROMPTS))
        check_answers([(answer.token_ids, answer.logprobs) for answer in answers])
        llm.generate("a", SamplingParams(stop_token_ids=list(range(260))))  # ends with its next step under way
        loop = llm._core._core
        assert loop.idle and loop.experts._open_steps == 0 < loop.runner.executors.streamed_experts
