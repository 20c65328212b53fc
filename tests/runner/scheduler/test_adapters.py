"""The registry, and turns at the slots. The simulation checks that no slot changes under a step."""

import pytest

from kt_service.common.errors import RequestError, ServiceError
from tests.runner.scheduler.simulation import expected_tokens, simulation


@pytest.fixture
def run():
    with simulation(overlaps=True) as run:
        run.load(a=1, b=2, c=3)
        yield run


def refusal(run, answer):
    assert not answer.done() and not run.core.idle
    run.finish()
    assert isinstance(answer.exception(), RequestError) and run.core.adapters == {"a": "1", "b": "2", "c": "3"}
    return str(answer.exception())


@pytest.mark.parametrize("name", ["", " x", "x\n", "base:x", "x" * 257, "\ud800", None, ["a"]])
def test_an_invalid_name_is_refused(run, name):
    assert refusal(run, run.core.load_adapter(name, "4")).startswith("lora_name: must be")
    assert "no adapter is named" in refusal(run, run.core.unload_adapter(name))


@pytest.mark.parametrize(
    ("folder", "message"), [("empty", "no weights"), ("huge", "MemoryError: too large"), ("", "folder"), (7, "folder")]
)
def test_a_failed_load_changes_nothing(run, folder, message):
    assert message in refusal(run, run.core.load_adapter("d", folder))
    run.load(d=4)


def test_a_name_is_in_use_from_the_load_to_the_end_of_the_unload(run):
    assert "in use" in refusal(run, run.core.load_adapter("a", "4"))
    first, second, early = (
        run.core.load_adapter("d", "4"),
        run.core.load_adapter("d", "5"),
        run.core.unload_adapter("d"),
    )
    with pytest.raises(RequestError, match=r"lora_path: .*still loading"):
        run.add("early", 5, "d")
    run.finish()
    assert first.result() is None and "in use" in str(second.exception()) and "still loading" in str(early.exception())
    run.core.unload_adapter("d")
    assert "still being unloaded" in refusal(run, run.core.load_adapter("d", "6"))


def test_requests_go_on_while_an_adapter_loads(run):
    answer = run.core.load_adapter("d", "4")
    run.add("chat", 5, max_tokens=3)
    for _ in range(9):
        run.step()
    assert run.wholes["chat"].finish_reason == "length" and not answer.cancel() and not run.core.idle


def test_unloading_refuses_new_requests_and_waits_for_the_others(run):
    requests = [run.add(name, 5, name, max_tokens=6) for name in "abc"]
    run.step()
    answers = [run.core.unload_adapter(name) for name in "ac"]  # one runs, and one waits for a slot
    with pytest.raises(RequestError, match="being unloaded"):
        run.add("late", 5, "a")
    assert list(run.core.adapters) == ["b"]
    while not run.core.idle:
        assert not any(answer.done() and name in run.scheduler for answer, name in zip(answers, "ac", strict=True))
        run.worker.work()
        run.step()
    assert run.runner.loaded == [2] and [answer.result() for answer in answers] == [None, None]
    for weights, request in enumerate(requests, 1):
        assert run.wholes[request.id].token_ids == expected_tokens(request, weights, 6)


def test_an_aborted_requests_adapter_outlasts_its_step(run):
    run.add("aborted", 5, "a", max_tokens=6)
    run.step()
    run.core.abort("aborted")
    answer = run.core.unload_adapter("a")
    assert run.runner.under_way and run.runner.slots[1] == 1
    run.finish()
    assert answer.result() is None and run.runner.slots[1] is None


def test_busy_adapters_starve_no_other_and_the_base_model_never_waits(run):
    started = {}
    for step in range(30):
        if step == 5:
            run.add("c", 3, "c")
        for name in ("a", "b", None):
            if step % 4 == 0:
                run.add(f"{name} {step}", 3, name, max_tokens=6)
        started |= {id: step for id, start, _ in run.step() if start == 0}
    assert started["c"] <= 5 + 7 < started["a 8"] + 3
    assert all(started[f"None {step}"] == step for step in range(0, 30, 4))


def test_a_turn_serves_all_that_waited_for_it():
    with simulation(slots=1) as run:
        run.load(a=1, b=2)
        for number in range(6):
            run.add(str(number), 3, "ab"[number % 2])
        assert [[id for id, _, _ in run.step()] for _ in range(2)] == [["0", "2", "4"], ["1", "3", "5"]]


def test_closing_answers_whoever_waits(run):
    answers = [run.core.load_adapter("d", "4"), run.core.unload_adapter("a"), run.core.unload_adapter("unknown")]
    run.core.close()
    assert all(isinstance(answer.exception(0), ServiceError) for answer in answers)
