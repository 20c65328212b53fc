import pytest

from kt_service.runner.offload.balance import SidecarTimes
from kt_service.runner.offload.switch import MIN_SHARED_SECONDS, MeasuredSwitch

EXPERTS, TOP_K, STEP_TOKENS, MAX_TOKENS = 128, 8, 2048, 16384
# An expert takes 20 us up to 8 rows, and 2.5 us for each row from there on.
TIMES = SidecarTimes([1, 8, 64], [20e-6, 20e-6, 160e-6])


def switch_of(copy_seconds, load=lambda: 1):
    return MeasuredSwitch(TIMES, copy_seconds, EXPERTS, TOP_K, STEP_TOKENS, MAX_TOKENS, load)


@pytest.mark.parametrize("rows", [20, 100, 400])
def test_the_point_is_where_an_expert_takes_longer_than_its_copy(rows):
    assert switch_of(rows * 2.5e-6).point == pytest.approx(rows * EXPERTS / TOP_K, abs=1)


def test_both_sides_share_a_step_that_the_mailbox_holds():
    switch = switch_of(50e-6)
    assert switch.streamed_share(15) == 0 and switch.streamed_share(STEP_TOKENS + 1) == 1
    assert switch.streamed_share(320) == pytest.approx(0.5)
    assert switch.streamed_share(STEP_TOKENS) == pytest.approx(320 / 370)


def test_a_step_that_can_pull_is_shared_later():
    switch = switch_of(50e-6, lambda: 1.1 * MIN_SHARED_SECONDS / (EXPERTS * 20e-6))
    assert switch.streamed_share(128) == 0 < switch.streamed_share(129)


def test_streaming_that_never_wins_has_no_switch_point():
    switch = switch_of(1)
    assert switch.point is None and switch.streamed_share(STEP_TOKENS) < 0.001


def test_a_fuller_cache_leaves_longer_prompts_to_the_sidecar():
    absent = [1.0]
    switch = switch_of(50e-6, lambda: absent[0])
    assert switch.streamed_share(300) > 0
    absent[0] = MIN_SHARED_SECONDS / (EXPERTS * 160e-6)
    assert switch.streamed_share(1020) == 0 < switch.streamed_share(1028)
    assert switch.point == pytest.approx(1024, abs=1)
    absent[0] = 0
    assert switch.point is None and switch.streamed_share(STEP_TOKENS) == 0
