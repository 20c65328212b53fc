import pytest

from kt_service.runner.offload.switch import MeasuredSwitch, climb

MAX_ROWS = 16384


def machine(sidecar_per_row, contention, copy=11e-3):
    """Seconds for a layer. Both sides read the touched experts: the sidecar once for each mailbox of rows."""

    def seconds(rows, share):
        touched = 1 - (15 / 16) ** rows
        sidecar, streamed = 5e-3 * touched * max(1, rows / 2048) + sidecar_per_row * rows, copy * touched
        return max((1 - share) * sidecar, share * streamed) * (contention if 0 < share < 1 else 1)

    return seconds


@pytest.mark.parametrize("per_row", [2e-6, 17e-6, 3e-4])
@pytest.mark.parametrize("contention", [1.2, 3])
def test_every_length_gets_a_path_near_the_best(per_row, contention):
    seconds = machine(per_row, contention)
    switch = MeasuredSwitch(climb(seconds, 2048), MAX_ROWS)
    for rows in range(16, MAX_ROWS + 1, 7):
        share = switch.streamed_share(rows)
        assert seconds(rows, share) <= 1.1 * min(seconds(rows, 0), seconds(rows, 1))
        assert rows <= 2048 or share in (0, 1), "the mailbox cannot hold so many rows"
        assert rows < switch.point or share >= 0.5
    assert any(0 < switch.streamed_share(rows) < 1 for rows in range(2048)) == (contention < 2)
    assert switch.streamed_share(15) == 0


def test_streaming_that_never_wins_has_no_switch_point():
    switch = MeasuredSwitch(climb(machine(2e-6, 3, copy=0.1), 2048), MAX_ROWS)
    assert switch.point is None and switch.streamed_share(MAX_ROWS) == 0


def test_a_slow_sidecar_is_not_timed_on_long_prompts():
    assert climb(machine(3e-4, 1), 2048)[-1].tokens == 256
