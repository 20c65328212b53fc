from types import SimpleNamespace

from kt_service.runner.offload.stream import POLL_SECONDS, sleep_until


def test_the_host_sleeps_until_the_gpu_reaches_an_event(monkeypatch):
    naps = []
    monkeypatch.setattr("kt_service.runner.offload.stream.time", SimpleNamespace(sleep=naps.append))
    sleep_until(SimpleNamespace(query=lambda: len(naps) == 3))
    assert naps == [POLL_SECONDS] * 3
