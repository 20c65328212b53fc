import pytest

from kt_service.common.errors import ServiceError, StartError
from kt_service.common.processes import restart_policy
from kt_service.common.processes.child import KilledAtStartError, KilledError
from kt_service.common.processes.restart_policy import MAX_RESTARTS, GaveUpError, RestartPolicy


def test_an_answer_or_a_steady_minute_starts_the_count_again(monkeypatch):
    def fail(times):
        for _ in range(times):
            policy.note_failure(KilledError("it died"))

    policy = RestartPolicy()
    monkeypatch.setattr(restart_policy, "STEADY_SECONDS", -1)
    for forgive in (policy.note_answer, policy.note_ready):
        fail(MAX_RESTARTS)
        forgive()
    fail(MAX_RESTARTS)  # none of which came after a finished load, however long that took
    with pytest.raises(GaveUpError, match="4 failures in a row; the last: it died"):
        fail(1)


@pytest.mark.parametrize("refusal", [StartError("too little memory"), ServiceError("no sidecar")])
def test_only_at_the_first_start_is_a_refusal_final(refusal, caplog):
    policy = RestartPolicy()
    policy.note_failure(KilledAtStartError("it was killed"))
    with pytest.raises(type(refusal)) as raised:
        policy.note_failure(refusal)
    assert raised.value is refusal
    policy.note_ready()
    policy.note_failure(refusal)
    assert caplog.messages == ["it was killed; restarting", f"{refusal}; restarting"]
