"""A server that suffers one fault after another, and is checked after each."""

import os
import random
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from tests.server.serving import ENDLESS_CONTEXT, Server, assert_nothing_left
from tests.support.processes import is_gone, memory_files, wait_until

# A prompt is cut at the same places whether or not its start is cached, so answers can be compared bit for bit.
CHUNK = 32
FLAGS = ("--device", "cpu", "--kt-cpuinfer", 1, "--chunked-prefill-size", CHUNK, "--max-total-tokens", ENDLESS_CONTEXT)
ENDLESS_PROMPT = random.Random(0).choices(range(256), k=100_000)
PROMPTS = {"short": ENDLESS_PROMPT[-5:], "long": ENDLESS_PROMPT[: 16 * CHUNK + 5]}
KNOWN_TOKENS = 200  # of the answer to the short prompt
SERVED = (None, "first", "later")  # the base model, an adapter of the command line, and one loaded since


class Fault(NamedTuple):
    victim: str
    number: signal.Signals
    phase: str


FAULTS = [
    Fault(*case)
    for case in product(
        ("sidecar", "runner", "front end"),
        (signal.SIGKILL, signal.SIGSTOP),
        ("loading", "prefill", "decode", "adapter"),
    )
]


def request(prompt, tokens, adapter):
    sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return {"input_ids": prompt, "sampling_params": sampling, "lora_path": adapter, "return_logprob": True}


def scored_tokens(answer):
    return [tuple(entry[:2]) for entry in answer["meta_info"]["output_token_logprobs"]]


class Rig:
    def __init__(self, model, adapters, scratch, truth=None):
        """`truth` is that of a rig which has met no fault."""
        self._model, self._adapters, self._scratch, self.truth = model, adapters, scratch, truth
        self._running = ExitStack()
        self.server = None

    def learn_truth(self):
        self._start()
        self._equip()
        assert self._load("late").status_code == 200
        self.truth = {}
        for adapter in (*SERVED, "late"):
            self.truth["short", adapter] = self._answer("short", KNOWN_TOKENS, adapter)
            self.truth["long", adapter] = self._answer("long", 4, adapter)
        assert len({tuple(answer[:4]) for answer in self.truth.values()}) == len(self.truth)
        self._unload("late")

    def close(self):
        if self.server:
            pids, output = {} if self.server.process.poll() else self.server.pids, self.server.output
            self._running.close()
            self.server = None
            assert_nothing_left(self._pids | pids)
            assert "Traceback" not in output and "lost track" not in output, output
            assert not list(self._temporary.iterdir())

    def suffer(self, fault, seed):
        self._fault, self._rng = fault, random.Random(seed)
        self._adapter = self._rng.choice(SERVED)
        try:
            if fault.phase != "loading":
                self._ensure_serving()
            getattr(self, f"_in_{fault.phase}")()
            if self._ends_server:
                self.server.process.wait()
                self.close()
            else:
                self._check_recovery()
        except BaseException as error:
            error.add_note(f"{fault}, seed {seed}; the server said:\n{self.server and self.server.output[-3000:]}")
            raise

    @property
    def _ends_server(self):
        return self._fault[:2] == ("front end", signal.SIGKILL)

    @property
    def _is_harmless(self):
        """Nobody is above the front end, so its stop can only be waited out."""
        return self._fault[:2] == ("front end", signal.SIGSTOP)

    @property
    def _temporary(self):
        return self._scratch / "temporary"

    def _start(self):
        self.close()
        self._temporary.mkdir(exist_ok=True)
        first, environment = f"first={self._adapters['first']}", {"TMPDIR": str(self._temporary)}
        environment |= {"TORCHINDUCTOR_CACHE_DIR": str(self._scratch / "torch"), "OMP_NUM_THREADS": "1"}
        server = Server(self._model, *FLAGS, "--lora-paths", first, environment=environment)
        self.server = self._running.enter_context(server)
        wait_until(lambda: server.health() and len(server.pids) == 3)
        self._pids, self._arena = server.pids, None

    def _equip(self):
        """Loads an adapter, whose folder then gets other weights in place."""
        self.server.ready()
        folder = shutil.copytree(self._adapters["later"], self._scratch / "later", dirs_exist_ok=True)
        assert self._load("later", folder).status_code == 200
        shutil.copytree(self._adapters["late"], folder, dirs_exist_ok=True)
        self._arena = memory_files(self.server.process.pid, "kt-arena")

    def _ensure_serving(self):
        if not self.server:
            self._start()
            self._equip()
        self._pids = self.server.pids
        assert self.server.http.post("/flush_cache").status_code == 200

    def _strike(self, within):
        time.sleep(self._rng.uniform(0, within))
        os.kill(pid := self._pids[self._fault.victim], self._fault.number)
        if self._is_harmless:
            time.sleep(self._rng.uniform(0.1, 1))
            os.kill(pid, signal.SIGCONT)

    def _in_loading(self):
        self._start()
        self._strike(within=1.5)

    def _in_prefill(self):
        with ThreadPoolExecutor(1) as pool:
            body = request(ENDLESS_PROMPT, 1, self._adapter)
            answer = pool.submit(self.server.post, "/generate", body)
            self.server.wait_for(running=1)
            self._strike(within=0.05)
            if self._ends_server:
                assert isinstance(answer.exception(), httpx.TransportError)
            elif self._is_harmless:
                self._abort()
                assert answer.result().json()["meta_info"]["finish_reason"]["type"] == "abort"
            else:
                assert answer.result().status_code == 503
                self._check_error(answer.result().json())

    def _in_decode(self):
        with closing(self.server.events("/generate", request(PROMPTS["short"], None, self._adapter))) as stream:
            events = [next(stream) for _ in range(self._rng.randint(1, 10))]
            self._strike(within=0.01)
            if self._is_harmless:
                self._abort()
            with suppress(*[httpx.TransportError] * self._ends_server):
                for event in stream:
                    events.append(event)
        if not self._ends_server:
            assert events.pop() == "[DONE]"
        if not (self._ends_server or self._is_harmless):
            self._check_error(events.pop())
        tokens = scored_tokens(events[-1])[:KNOWN_TOKENS]
        assert tokens and tokens == self.truth["short", self._adapter][: len(tokens)]

    def _in_adapter(self):
        runner = self._pids["runner"]
        before = memory_files(runner, "kt-adapter")
        with ThreadPoolExecutor(1) as pool:
            answer = pool.submit(self._load, "late")
            while not (answer.done() or memory_files(runner, "kt-adapter") - before):
                pass  # until its routed part is being packed, which a pause here would miss
            self._strike(within=0.002)
            if self._ends_server:
                return answer.exception()
            status = answer.result().status_code
        assert status == 200 or (status == 503 and not self._is_harmless), answer.result().text
        self._await_recovery()
        assert ("late" in self._info()["loaded_adapters"]) == (status == 200)
        if status == 200:
            assert self._answer("short", 8, "late") == self.truth["short", "late"][:8]
            self._unload("late")

    def _check_error(self, body):
        ending = "was killed by SIGKILL" if self._fault.number == signal.SIGKILL else "stopped answering"
        assert f"the {self._fault.victim} {ending}" in body["error"]["message"]
        victim = self._fault.victim
        assert self.server.health() == 503 or self._info()["pids"][victim] != self._pids[victim]

    def _await_recovery(self):
        victim = self._fault.victim
        if not self._is_harmless:
            wait_until(lambda: self._info().get("pids", self._pids)[victim] != self._pids[victim], patience=300)
        self.server.ready()

    def _check_recovery(self):
        self._await_recovery()
        victim, pids = self._fault.victim, self.server.pids
        if self._fault.phase == "loading":
            self._equip()
        else:
            assert {name for name in pids if pids[name] != self._pids[name]} == {victim} - {"front end"}
            assert memory_files(pids["sidecar"], "kt-arena") == self._arena
        assert all(is_gone(pid) for pid in self._pids.values() if pid not in pids.values())
        assert len(psutil.Process(pids["front end"]).children(recursive=True)) == 2

        info = self._info()
        assert info["pids"] | {"front end": pids["front end"]} == pids
        assert info["loaded_adapters"] == {"first": str(self._adapters["first"]), "later": str(self._scratch / "later")}
        assert self._answer("long", 4, self._adapter) == self.truth["long", self._adapter]
        for adapter in SERVED:
            assert self._answer("short", 8, adapter) == self.truth["short", adapter][:8]
        held = {"kt-arena": 1, "kt-mailbox": 1, "kt-adapter": 2}
        for name in ("runner", "sidecar"):
            wait_until(lambda pid=pids[name]: {label: len(memory_files(pid, label)) for label in held} == held)
        assert not list(self._temporary.iterdir())

    def _answer(self, prompt, tokens, adapter):
        answer = self.server.post("/generate", request(PROMPTS[prompt], tokens, adapter))
        assert answer.status_code == 200, answer.text
        return scored_tokens(answer.json())

    def _info(self):
        assert self.server.process.poll() is None
        return self.server.http.get("/get_server_info").json()

    def _abort(self):
        assert self.server.post("/abort_request", {"abort_all": True}).status_code == 200

    def _load(self, name, folder: Path | None = None):
        body = {"lora_name": name, "lora_path": str(folder or self._adapters[name])}
        return self.server.post("/load_lora_adapter", body)

    def _unload(self, name):
        assert self.server.post("/unload_lora_adapter", {"lora_name": name}).status_code == 200
