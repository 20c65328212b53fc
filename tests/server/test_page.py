"""The status page in headless Chromium. KT_TEST_SCREENSHOTS names a folder for pictures of it."""

import json
import os
import re
import shutil
import signal
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import numpy as np
import pytest

from tests.server.serving import API_KEY, Server
from tests.support.checkpoints import change_config
from tests.support.processes import wait_until

pytestmark = pytest.mark.long

MARKUP = '<img src=x onerror="document.title=1"></p><script>alert(1)</script>&amp; **b**'
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
ON_LOOPBACK = "--host-resolver-rules=MAP *.test 127.0.0.1"
WIDE, NARROW = {"width": 1360, "height": 900}, {"width": 360, "height": 740}
LAYERS, EXPERTS = 61, 384
HELD_START = """
import os, sys, time
from kt_service.cli.serve import main
from kt_service.server import backend

def held(settings, gate=sys.argv.pop(1), plan_start=backend.plan_start):
    while not os.path.exists(gate):
        time.sleep(0.05)
    return plan_start(settings)

backend.plan_start = held
main()
"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.fail("these tests need Chromium on the PATH; install it, as with `apt install chromium`", pytrace=False)
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*QUIET, ON_LOOPBACK])


class Tab:
    def __init__(self, page):
        self.page = page
        self.faults, self.asked = [], []
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: self.faults.append(error))
        page.on("console", self._hear)
        page.on("request", lambda request: self.asked.append(request))

    def _hear(self, line):
        """Chromium reports breaches of the policy here, and every 401."""
        if line.type in ("error", "warning") and "Failed to load resource" not in line.text:
            self.faults.append(line.text)

    def open(self, server):
        self.home = f"http://127.0.0.1:{server.port}/"
        self.page.goto(self.home)
        return self

    def shows(self, selector, text):
        from playwright.sync_api import expect

        expect(self.page.locator(selector).last).to_have_text(text)
        expect(self.page.locator(selector).last).to_be_visible()

    def send(self, text):
        self.page.fill("#prompt", text)
        self.page.press("#prompt", "Enter")

    def unlock(self, key):
        self.page.fill("#key", key)
        self.page.press("#key", "Enter")

    @property
    def last_body(self):
        return next(request.post_data_json for request in reversed(self.asked) if request.method == "POST")

    def look(self, name):
        assert self.page.evaluate("document.documentElement.scrollWidth <= innerWidth"), "the page scrolls sideways"
        if folder := os.environ.get("KT_TEST_SCREENSHOTS"):
            self.page.screenshot(path=Path(folder) / f"{name}.png", full_page=True)


@pytest.fixture
def tab(browser):
    with browser.new_context(viewport=WIDE) as context:
        yield (tab := Tab(context.new_page()))
        assert not tab.faults
        assert all(request.url.startswith(tab.home) for request in tab.asked)


class Script:
    """Answers in the place of a server that has a GPU and a large model."""

    def __init__(self, tab, server):
        rng = np.random.default_rng(0)
        self.choices = (40 * rng.lognormal(0, 0.8, (LAYERS, EXPERTS))).astype(int)
        self.resident = self.choices * rng.uniform(0.6, 1.4, self.choices.shape) > 130
        self.choices[0, :2], self.resident[0, :2] = 0, (True, False)
        self.choices[0, 2:4], self.resident[0, 2:4] = 5000, (True, False)
        self.status = server.http.get("/status").json() | {"name": "large", "dram_bytes_per_second": 200e9}
        self.status["runner"]["device"] = "cuda"
        self.status["counts"] = dict.fromkeys(self.status["counts"], 0) | {"cache_tokens": 1000, "used_tokens": 250}
        self.status["counts"] |= {"running": 2, "most_running": 64, "resident_slots": 3400, "resident_bytes": 5.7e9}
        self.each_second = {"generated_tokens": 40, "prefilled_tokens": 700, "timed_steps": 20, "timed_tokens": 40}
        self.each_second |= {"timed_seconds": 1, "timed_engine_seconds": 0.75, "timed_handoff_seconds": 0.01}
        self.each_second |= {"timed_engine_bytes": 120e9, "expert_choices": 9000, "resident_hits": 7200}
        self.each_second |= {"timed_sequences": 40}
        self.reply = []
        tab.page.route("**/status", self._tick)
        tab.page.route("**/status/experts", self._routing)
        tab.page.route("**/v1/chat/completions", lambda route: route.fulfill(body="".join(self.reply)))
        tab.open(server)

    def say(self, *deltas, end="data: [DONE]\n\n"):
        chunks = [{"choices": [{"delta": d}], "usage": {"completion_tokens": n}} for n, d in enumerate(deltas, 1)]
        self.reply = [": keep-alive\n\n", *(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks), end]

    def _tick(self, route):
        self.status["seconds"] += 1
        for name, amount in self.each_second.items():
            self.status["counts"][name] += amount
        route.fulfill(json=self.status)

    def _routing(self, route):
        cells = {"choices": self.choices.ravel().tolist(), "resident": np.flatnonzero(self.resident).tolist()}
        route.fulfill(json={"layers": list(range(3, 3 + LAYERS)), "experts": EXPERTS, **cells})


def test_with_a_key_it_chats_through_an_adapter_and_shows_the_time(tab, managed):
    tab.open(managed).shows("#state", "Locked")
    tab.unlock("wröng 🔑")
    tab.shows("#key-note", "The server refused that key.")
    tab.look("locked")
    tab.unlock(API_KEY)
    tab.shows("#name", "tiny:v1")
    tab.page.reload()
    tab.shows("#state", "Serving")

    replies, question = {}, {"role": "user", "content": "Why is the sky blue?"}
    tab.page.fill("#temperature", "0")
    tab.page.fill("#max-tokens", "24")
    for adapter in ("", "first"):
        tab.page.click("#clear")
        tab.page.select_option("#adapter", adapter)
        tab.send(question["content"])
        tab.shows(".assistant .note", re.compile(rf"^{adapter and 'adapter first · '}\d+ tokens · first in"))
        replies[adapter] = tab.page.text_content(".assistant .content")
        options = {"model": adapter or "default", "messages": [question], "temperature": 0, "max_tokens": 24}
        assert replies[adapter] == managed.openai.chat.completions.create(**options).choices[0].message.content
    assert replies[""] != replies["first"]

    tab.send("And at night?")
    tab.shows(".assistant:nth-child(4) .note", re.compile("first in"))
    assert [turn["content"] for turn in tab.last_body["messages"]] == [
        *(question["content"], replies["first"], "And at night?")
    ]
    tab.shows("#runner-name", "Attention and the rest, on the CPU")
    for part in ("experts", "runner", "handoff"):
        tab.shows(f"#{part}-time", re.compile(r"^[\d.]+ [mµ]?s$"))
    tab.shows("#heat-summary", re.compile(r"3 layers of 7 experts, chosen [1-9].* All are in RAM"))
    assert tab.page.is_hidden("#hit-rate-tile")
    tab.look("cpu")


def test_a_refusal_keeps_the_message_and_stop_ends_the_request(tab, server):
    tab.open(server).shows("#state", "Serving")
    tab.page.fill("#temperature", "9999999")
    tab.send("Hello")
    tab.shows(".assistant .error", re.compile("temperature"))
    assert tab.page.input_value("#prompt") == "Hello"

    tab.page.fill("#temperature", "")
    tab.page.fill("#max-tokens", "")
    endless = {"ignore_eos": True}
    tab.page.route("**/v1/chat/*", lambda route: route.continue_(post_data=route.request.post_data_json | endless))
    tab.send("Hello")
    tab.shows("#running", "1")
    tab.shows("#output-rate", re.compile("^[1-9]"))
    tab.page.click("#send")
    tab.shows(".assistant .note", re.compile("stopped$"))
    server.wait_for(running=0)
    assert len(tab.last_body["messages"]) == 1


def test_it_follows_a_server_from_loading_to_its_end(tab, tiny_model, tmp_path):
    base_model = change_config(
        shutil.copytree(tiny_model, tmp_path / "base"), "tokenizer_config.json", chat_template=""
    )
    gate = tmp_path / "gate"
    with Server(base_model, "--served-model-name", MARKUP, launcher=("-c", HELD_START, gate)) as server:
        wait_until(server.health)
        tab.open(server).shows("#notice", re.compile("loading"))
        tab.look("loading")
        gate.touch()
        tab.shows("#name", MARKUP)
        tab.shows("#time-empty", re.compile("Nothing has been decoded"))
        tab.look("fresh")
        tab.page.fill("#max-tokens", "3")
        tab.send("Once upon")
        tab.shows(".assistant .note", re.compile("first in"))
        assert tab.last_body["prompt"] == "Once upon"
        assert not any(name.startswith("kt_http_errors_total 4") for name in server.metrics())

        tab.shows("#heat-summary", re.compile("chosen [1-9]"))
        os.kill(server.pids["runner"], signal.SIGKILL)
        tab.shows("#state", "Not ready")
        tab.look("restarting")
        tab.shows("#heat-summary", re.compile("chosen 0 times"))
        tab.shows("#state", "Serving")
    tab.shows("#state", "Unreachable")


def test_the_figures_follow_from_the_counts(tab, server):
    script = Script(tab, server)
    expected = {"output-rate": "40", "prefill-rate": "700", "cache": "25%", "step-time": "50 ms"}
    expected |= {"step-rate": "20 tokens/s in each of 2 streams", "experts-time": "37.5 ms", "experts-share": "75%"}
    expected |= {"runner-time": "12 ms", "handoff-time": "0.5 ms", "limit-time": "30 ms", "limit-share": "60%"}
    expected |= {"hit-rate": "80%", "hit-rate-note": "room for 3,400 experts, in 5.7 GB"}
    expected["time-note"] = re.compile("6 GB of experts in each, at 160 GB/s: 80% of the 200 GB/s")
    for name, text in expected.items():
        tab.shows(f"#{name}", text)
    widths = [tab.page.locator(f"#{name}-bar").bounding_box()["width"] for name in ("experts", "runner", "limit")]
    assert np.divide(widths, widths[0]) == pytest.approx([1, 12 / 37.5, 30 / 37.5], abs=0.01)

    script.status["counts"] |= dict.fromkeys(script.each_second, 0)  # as after a restart
    script.each_second["timed_steps"], script.status["dram_bytes_per_second"] = 40, None
    tab.shows("#step-time", "25 ms")
    tab.shows("#limit-time", "not measured")


def test_drafts_show_their_gain_and_leave_the_rates_true(tab, server):
    script = Script(tab, server)
    tab.shows("#step-rate", "20 tokens/s in each of 2 streams")
    assert tab.page.is_hidden("#draft-gain-tile")

    script.each_second |= {"generated_tokens": 100, "timed_tokens": 100, "draft_tokens": 80}
    script.each_second |= {"accepted_draft_tokens": 60, "drafted_seconds": 1, "undrafted_seconds": 1.7}
    expected = {
        "draft-gain": "1.70\N{MULTIPLICATION SIGN}",
        "draft-gain-note": "75% accepted",
        "output-rate": "100",
        "step-time": "50 ms",
    }
    expected["step-rate"] = "50 tokens/s in each of 2 streams, at 2.5 tokens a step"
    for name, text in expected.items():
        tab.shows(f"#{name}", text)
    tab.look("drafts")
    tab.page.set_viewport_size(NARROW)
    tab.look("drafts-narrow")

    script.each_second = dict.fromkeys(script.each_second, 0)
    tab.shows("#draft-gain", "\N{EN DASH}")
    tab.shows("#draft-gain-note", "75% accepted since the start")


def test_the_map_of_a_large_model_marks_the_resident_experts(tab, server):
    script = Script(tab, server)
    share = script.choices[script.resident].sum() / script.choices.sum()
    tab.shows("#heat-summary", re.compile(rf"61 layers of 384 .* holds {script.resident.sum():,} .* had {share:.0%}"))
    colours = tab.page.evaluate(
        """([layers, experts]) => {
            const canvas = document.getElementById("map"), { width, height } = canvas;
            const { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
            return Array.from({ length: layers * experts }, (_, at) => {
                const x = Math.floor(((at % experts) + 0.5) * width / experts);
                const y = Math.floor((Math.floor(at / experts) + 0.5) * height / layers);
                return data[4 * (y * width + x)] - data[4 * (y * width + x) + 2];
            }).join();
        }""",
        [LAYERS, EXPERTS],
    )
    warmth = np.array(colours.split(","), int).reshape(LAYERS, EXPERTS)  # red less blue
    assert np.array_equal(warmth > 0, script.resident)
    assert warmth[0, 2] > warmth[0, 0] and warmth[0, 3] < warmth[0, 1]

    box = tab.page.locator("#map").bounding_box()
    tab.page.hover("#map", position={"x": 200.5 * box["width"] / EXPERTS, "y": 60.5 * box["height"] / LAYERS})
    tab.shows("#cell", re.compile(f"^Layer 63, expert 200, .*: {script.choices[60, 200]} choices"))
    tab.page.press("#map", "ArrowUp")
    tab.shows("#cell", re.compile("^Layer 62, expert 200"))
    script.say({"reasoning_content": "Think of scattering."}, {"content": "Air scatters blue light the most."})
    tab.send("Why is the sky blue?")
    tab.shows(".assistant .note", re.compile("2 tokens"))
    tab.look("large")
    tab.page.set_viewport_size(NARROW)
    tab.look("narrow")

    tab.page.set_viewport_size(WIDE)
    tab.page.emulate_media(color_scheme="dark")
    tab.page.check("#sorted")
    tab.page.focus("#map")
    tab.shows("#cell", re.compile("^Layer 3, expert 2, on the GPU: 5,000 choices"))
    tab.look("dark")
    tab.page.check("#from-now")
    script.choices[5, 5] += 9
    tab.shows("#heat-summary", re.compile("chosen 9 times"))


def test_text_stays_text(tab, server):
    script = Script(tab, server)
    script.status |= {"name": MARKUP * 3, "adapters": [MARKUP]}
    script.status["runner"]["paths"] = [MARKUP]
    tab.page.set_viewport_size(NARROW)
    tab.page.select_option("#adapter", MARKUP)
    failure = {"error": {"message": MARKUP, "code": 503}}
    script.say({"reasoning_content": MARKUP}, *({"content": c} for c in MARKUP), end=f"data: {json.dumps(failure)}\n\n")
    tab.send(MARKUP + "w" * 300)
    for selector in (".assistant .error", ".assistant .content", ".assistant details p", "#path-list li"):
        tab.shows(selector, MARKUP)
    tab.shows(".user .content", MARKUP + "w" * 300)
    assert (tab.page.locator("img").count(), tab.page.locator("script").count()) == (1, 1)
    tab.look("markup")

    script.status["adapters"] = []
    script.say({"content": "cut"}, end="")
    tab.page.wait_for_selector("#adapter option:checked:has-text('(unloaded)')", state="attached")
    tab.send("Again")
    tab.shows(".assistant .error", "the connection closed before the reply ended")
    assert tab.last_body["model"] == MARKUP


@contextmanager
def proxy_to(server):
    """As nginx does by default, it rewrites `Host` and adds no header. Outside /llm/ it serves an empty page."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            answer = httpx.Response(200, html="<title>Another site</title>")
            if self.path.startswith("/llm/"):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                headers = [(name, value) for name, value in self.headers.items() if name.lower() != "host"]
                url = server.url + self.path.removeprefix("/llm")
                answer = httpx.request(self.command, url, content=body, headers=headers, timeout=120, trust_env=False)
            self.send_response(answer.status_code)
            self.send_header("Content-Type", answer.headers["Content-Type"])
            self.end_headers()
            self.wfile.write(answer.content)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield proxy.server_port
        finally:
            proxy.shutdown()


@pytest.mark.parametrize("name", ["server", "managed"])
def test_it_chats_behind_a_proxy_that_hides_its_own_name(tab, request, name):
    with proxy_to(request.getfixturevalue(name)) as port:
        tab.home = f"http://proxy.test:{port}/llm/"
        tab.page.goto(tab.home)
        if name == "managed":
            tab.unlock(API_KEY)
        tab.shows("#state", "Serving")
        tab.page.fill("#max-tokens", "4")
        tab.send("Hello")
        tab.shows(".assistant .note", re.compile("first in"))


def test_a_local_page_may_call_and_a_foreign_one_may_not(browser, server):
    generate = """async ([url, options]) => {
        const body = JSON.stringify({text: "a", sampling_params: {max_new_tokens: 1}});
        return fetch(url + "/generate", {method: "POST", body, ...options}).then((answer) => answer.status, () => null);
    }"""
    flush = """(url) => new Promise((done) => Object.assign(new Image(), {src: url + "/flush_cache", onerror: done}))"""
    posing = {"headers": {"Content-Type": "application/json", "X-KT-Page": "1"}}
    with proxy_to(server) as port, browser.new_page() as page:
        page.goto(f"http://localhost:{port}/")
        assert page.evaluate(generate, [server.url, posing]) == 200

        before = server.metrics().get("kt_http_errors_total 403", 0)
        page.goto(f"http://foreign.test:{port}/")
        assert page.evaluate(generate, [server.url, posing]) is None
        page.evaluate(generate, [server.url, posing | {"mode": "no-cors"}])
        page.evaluate(flush, server.url)
        assert server.metrics()["kt_http_errors_total 403"] == before + 3
        assert "--allowed-hosts" in page.goto(f"http://rebound.test:{server.port}/").text()
