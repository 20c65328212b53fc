"""What the status page is served, without a browser."""

import re

import pytest

from tests.server.serving import API_KEY, bearer
from tests.support.processes import wait_until

NO_KEY = {"Authorization": ""}


def test_the_page_needs_no_key_and_names_nothing_elsewhere(managed):
    unread, seen = ["/"], set()
    while unread:
        seen.add(route := unread.pop())
        response = managed.http.get(route, headers=NO_KEY)
        assert response.status_code == 200
        policy = dict(part.split(maxsplit=1) for part in response.headers["content-security-policy"].split(";"))
        assert policy["default-src"] == "'none'" and set(policy.values()) == {"'none'", "'self'", "'script'"}
        assert "://" not in response.text.replace('xmlns="http://www.w3.org/2000/svg"', "")
        unread += {f"/page/{name}" for name in re.findall(r'"(?:page|\.)/([\w.]+)"', response.text)} - seen
    assert {"/page/page.css", "/page/heat.js"} < seen


@pytest.mark.parametrize("name", ["absent.js", "..%2Fapp.py", "%2E%2E/status", "page.css/"])
def test_no_other_file_is_served(managed, name):
    assert managed.http.get(f"/page/{name}", headers=NO_KEY).status_code == 404


@pytest.mark.parametrize("route", ["/status", "/status/experts"])
def test_its_data_need_the_key(managed, route):
    assert managed.http.get(route, headers=NO_KEY).status_code == 401
    response = managed.http.get(route, headers=bearer(API_KEY))
    assert response.status_code == 200 and "secret" not in response.text


def test_a_request_shows_in_the_counts(managed):
    def choices():
        return sum(managed.http.get("/status/experts").json()["choices"])

    managed.wait_for(running=0)
    before, chosen = managed.http.get("/status").json(), choices()
    assert (before["name"], before["takes"], "first" in before["adapters"]) == ("tiny:v1", "messages", True)
    managed.post("/generate", {"input_ids": [77, 3, 9], "sampling_params": {"max_new_tokens": 12, "ignore_eos": True}})
    after = managed.http.get("/status").json()["counts"]
    added = {name: after[name] - count for name, count in before["counts"].items() if not isinstance(count, str)}
    assert (added["generated_tokens"], added["prefilled_tokens"]) == (12, 3)
    assert added["timed_steps"] == added["timed_sequences"] == 9 - added["accepted_draft_tokens"]
    assert min(added["timed_engine_seconds"], added["timed_handoff_seconds"]) > 0
    assert managed.metrics()["kt_timed_steps_total"] == after["timed_steps"]
    wait_until(lambda: choices() >= chosen + (3 + 11) * 3 * 5)
