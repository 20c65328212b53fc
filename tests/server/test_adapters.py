"""Adapters over HTTP. The served name has a colon, and the adapter "first" is loaded at the start."""

import gc
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest

from kt_service.common.records import RunnerInfo
from kt_service.runner import process as runner_process
from tests.server.serving import ENDLESS
from tests.support.processes import wait_until

SCORING = {"input_ids": list(b"abcdef"), "sampling_params": {"max_new_tokens": 0}}
SCORING |= {"return_logprob": True, "logprob_start_len": 0}


def scores_in(answer):
    return [entry[0] for entry in answer["meta_info"]["input_token_logprobs"][1:]]


def scores(server, **choice):
    response = server.post("/generate", SCORING | choice)
    assert response.status_code == 200, response.text
    return pytest.approx(scores_in(response.json()), abs=0.05)


def listed(server):
    return {card.id: card.parent for card in server.openai.models.list()}


def completion(server, **choice):
    return server.post("/v1/completions", {"prompt": "abcdef", "max_tokens": 8, "temperature": 0} | choice)


def test_the_start_says_that_an_adapter_must_be_asked_for(managed):
    wait_until(lambda: "Serving tiny:v1" in managed.output)
    assert "Adapter 'first': only for requests that give that name" in managed.output


def test_each_way_of_naming_an_adapter_picks_it(managed):
    def text(**choice):
        return completion(managed, **choice).json()["choices"][0]["text"]

    base, adapted = text(), text(lora_path="first")
    assert base != adapted
    assert [text(model=name) for name in ("first", "base:first", "tiny:v1:first")] == [adapted] * 3
    assert text(model="tiny:v1", lora_path="first") == adapted
    assert [text(model=name) for name in ("tiny:v1", "default")] == [base] * 2


@pytest.mark.parametrize(
    "choice", [{"model": "frist"}, {"model": "base:frist"}, {"model": "tiny:v1:"}, {"lora_path": "frist"}]
)
def test_an_unknown_adapter_never_gets_the_base_model(managed, choice):
    response = completion(managed, **choice)
    assert (response.status_code, [response.json()["error"]["param"]]) == (400, list(choice))


def test_without_adapters_any_foreign_name_is_the_model(server, tiny_model):
    assert [completion(server, model=name).status_code for name in ("gpt-4o", "qwen3:30b")] == [200, 200]
    assert completion(server, model=f"{tiny_model}:whatever").status_code == 400


@pytest.mark.parametrize("prefix", ["", "/v1"])
def test_an_adapter_comes_and_goes(managed, adapter_folders, prefix):
    loaded = managed.post(f"{prefix}/load_lora_adapter", {"lora_name": "org/new", "lora_path": adapter_folders[1]})
    both = dict(zip(["first", "org/new"], adapter_folders, strict=True))
    assert loaded.json() == {"success": True, "error_message": "", "loaded_adapters": both}
    assert listed(managed) == {"tiny:v1": None, "first": "tiny:v1", "org/new": "tiny:v1"}
    assert managed.openai.models.retrieve("org/new").root == adapter_folders[1]

    names = [None, "first", "org/new"]
    batch = managed.post("/generate", SCORING | {"input_ids": [SCORING["input_ids"]] * 3, "lora_path": names}).json()
    alone = [scores(managed, lora_path=name) for name in names]
    matches = [[scores_in(answer) == expected for expected in alone] for answer in batch]
    assert matches == [[True, False, False], [False, True, False], [False, False, True]]

    unloaded = managed.post(f"{prefix}/unload_lora_adapter", {"lora_name": "org/new"})
    assert unloaded.json()["loaded_adapters"] == {"first": adapter_folders[0]}
    assert completion(managed, model="org/new").status_code == 400
    assert managed.http.get("/v1/models/org/new").status_code == 404


def test_the_collections_that_a_load_sets_off_pass_over_what_the_runner_started_with():
    def is_walked():
        return any(one is model for one in gc.get_objects())

    model, when_ready = [[]], []
    assert is_walked()
    with (
        patch("kt_service.runner.core.engine_core.start_core") as loop,
        patch.object(runner_process, "CoreService"),
        patch.object(runner_process, "zmq"),
        patch.object(runner_process, "answer_probes"),
        patch.object(runner_process, "KeptModel"),
    ):
        loop.return_value.info = RunnerInfo(1, 1, 1, "cpu", "", "", (), 1)
        try:
            runner_process._serve(lambda _: when_ready.append(is_walked()), {"model": "m"}, "m", "a", 0, "s", True, 0)
        finally:
            gc.unfreeze()
    assert when_ready == [False]


def test_a_failed_load_changes_nothing(managed, adapter_folders, tmp_path):
    before = scores(managed, lora_path="first").expected
    for route, body in [
        ("/load_lora_adapter", {"lora_name": "first", "lora_path": adapter_folders[1]}),
        ("/load_lora_adapter", {"lora_name": "tiny:v1", "lora_path": adapter_folders[1]}),
        ("/load_lora_adapter", {"lora_name": "new", "lora_path": str(tmp_path)}),
        ("/load_lora_adapter", {"lora_name": "new", "lora_path": "a\0"}),
        ("/load_lora_adapter", {"lora_name": "new", "lora_path": "a" * 4000}),
        ("/load_lora_adapter", {"lora_name": "new", "lora_path": "~nobody-here/a"}),
        ("/load_lora_adapter", {"lora_name": 1}),
        ("/unload_lora_adapter", {"lora_name": "absent"}),
        ("/unload_lora_adapter", []),
    ]:
        response = managed.post(route, body)
        assert (response.status_code, response.json().get("success")) == (400, False), response.text
        assert response.json()["error_message"]
        assert response.json()["loaded_adapters"] == {"first": adapter_folders[0]}
    assert before == scores(managed, lora_path="first")


def test_an_unload_waits_for_requests_and_no_disconnect_holds_it_up(managed, adapter_folders):
    load = {"lora_name": "brief", "lora_path": adapter_folders[1]}
    with managed.in_a_long_step(), managed.send("/load_lora_adapter", load):
        wait_until(lambda: '"lora_name": "brief"' in managed.output)
    wait_until(lambda: "brief" in listed(managed))

    with ThreadPoolExecutor(1) as pool:
        with managed.send("/generate", ENDLESS | {"lora_path": "brief"}):
            managed.wait_for(running=1)
            unloaded = pool.submit(managed.post, "/unload_lora_adapter", {"lora_name": "brief"})
            wait_until(lambda: "brief" not in listed(managed))
            assert completion(managed, model="brief").status_code == 400
            assert (unloaded.done(), managed.stats()["running"]) == (False, 1)
        assert unloaded.result().json()["success"]
