"""Which weights a request's `model` and `lora_path` choose."""

import os
import shutil
import signal
from types import SimpleNamespace

import pytest

from kt_service.common.errors import RequestError
from kt_service.common.settings import ServerSettings
from kt_service.server.backend import ServedModel
from tests.server.serving import Server
from tests.support.processes import wait_until

BASE, REFUSED = None, "refused"
OWN = [None, "", "default", "tiny:v1", "alias"]
FOREIGN = ["gpt-4o", "qwen3:30b", "hf.co/a/b:Q4:x"]


def chooser(loaded=(), gone=(), default=None):
    link = SimpleNamespace(adapters=dict.fromkeys(loaded), known_adapters={*loaded, *gone})
    settings = ServerSettings(served_model_name=["tiny:v1", "alias"])
    unused = dict.fromkeys(["eos_token_ids", "config", "sampling_defaults", "info", "admission", "chat_format"])
    model = ServedModel(name="tiny:v1", settings=settings, link=link, default_adapter=default, **unused)

    def choose(*names, lora_path=None):
        """What all these names get."""
        [choice] = {one(name, lora_path) for name in names}
        return choice

    def one(name, lora_path):
        try:
            return model.adapter_for(name, lora_path)
        except RequestError:
            return REFUSED

    return choose


@pytest.mark.parametrize("default", [None, "law"])
def test_without_a_choice_of_adapters_foreign_names_get_the_default(default):
    choose = chooser(loaded=[default] if default else [], gone=["sql"], default=default)
    assert choose(*OWN, *FOREIGN) == default
    assert choose("sql", "base:sql", "tiny:v1:x", "tiny:v1:", "alias:x", "default:x") == REFUSED
    assert choose(*OWN, *FOREIGN, lora_path="x") == REFUSED
    assert choose(*OWN, *FOREIGN, lora_path="default") is BASE
    assert choose("tiny:v1:default", "alias:default", "base:default") is BASE


@pytest.mark.parametrize("default", [None, "law"])
def test_beside_adapters_unknown_names_are_refused(default):
    choose = chooser(loaded=["law", "v1"], default=default)
    assert choose(*OWN) == default
    assert choose(*FOREIGN, "lwa", "base:lwa") == REFUSED
    assert choose("v1", "base:v1", "alias:v1", "tiny:v1:v1", lora_path="law") == choose(*OWN, lora_path="v1") == "v1"
    assert choose("tiny:v1:default") is choose(*OWN, lora_path="default") is BASE


def test_the_base_model_never_answers_for_an_unloaded_default():
    choose = chooser(gone=["law"], default="law")
    assert choose(*OWN, *FOREIGN, "law") == REFUSED
    assert choose("alias:default") is choose(*OWN, lora_path="default") is BASE


def test_a_ktransformers_launch_line_serves_its_adapter_with_its_template(tiny_model, adapter_folders, tmp_path):
    def text(**choice):
        body = {"prompt": "abcdef", "max_tokens": 8, "temperature": 0} | choice
        answer = server.post("/v1/completions", body).json()
        return answer["choices"][0]["text"] if "choices" in answer else answer["error"]["message"]

    def generated(**choice):
        sampling = {"max_new_tokens": 8, "temperature": 0}
        return server.post("/generate", {"text": "abcdef", "sampling_params": sampling} | choice).json()["text"]

    def listed():
        return {card.id: card.parent for card in server.openai.models.list()}

    def load(name, folder):
        return server.post("/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)}).json()["error_message"]

    folder = shutil.copytree(adapter_folders[1], tmp_path / "law")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content * 100 }}")
    with Server(tiny_model, "--kt-expert-lora-path", folder, "--served-model-name", "a", "b") as server:
        server.ready()
        adapted, base = text(model="law"), text(model="a:default")
        assert adapted != base == text(lora_path="default") == generated(lora_path="default")
        assert {text(), generated(), *(text(model=name) for name in ("a", "b", "default", "qwen3:30b"))} == {adapted}
        assert listed() == {"a": "a:default", "b": "a:default", "a:default": None, "law": "a:default"}
        assert server.openai.models.retrieve("b:law").root == str(folder)
        assert server.http.get("/model_info").json().items() >= {"served_model_names": ["a", "b"]}.items()

        (folder / "chat_template.jinja").write_text("{% for %}")
        assert "does not compile" in load("broken", folder) and "no adapter named" in text(model="broken")
        os.kill(runner := server.pids["runner"], signal.SIGKILL)
        wait_until(lambda: server.http.get("/server_info").json().get("pids", {}).get("runner", runner) != runner)
        assert text() == adapted
        reply = server.openai.chat.completions.create(
            model="a", messages=[{"role": "user", "content": "x"}], max_tokens=1
        )
        assert reply.usage.prompt_tokens == 100

        assert server.post("/unload_lora_adapter", {"lora_name": "law"}).status_code == 200
        assert "the default adapter 'law' is not loaded" in text(model="a")
        assert (listed(), text(model="a:default")) == ({"a:default": None}, base)
        assert not load("law", adapter_folders[0])
        assert text() == text(model="law") not in (adapted, base)
