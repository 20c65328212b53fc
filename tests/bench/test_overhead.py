import pytest

from kt_service import StartError
from kt_service.bench.overhead import step_seconds
from kt_service.bench.serve import TimedStream
from tests.bench.test_commands import lines
from tests.support.checkpoints import write_random_checkpoint


def test_only_the_steps_that_all_streams_share_count():
    early, late = TimedStream(0, [1, 1.1, 3.0, 5.0, 7.0, 9.0]), TimedStream(0, [2.99, 4.99, 6.99, 8.99, 9.1, 9.2])
    assert step_seconds([early, late]) == pytest.approx(2)


def test_streams_that_ran_in_turn_give_no_figure():
    with pytest.raises(StartError, match="raise --output-tokens"):
        step_seconds([TimedStream(0, [1, 2]), TimedStream(0, [3, 4])])


@pytest.mark.long
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_both_sides_attach_to_a_sidecar_that_takes_the_flags(tmp_path, device):
    model = write_random_checkpoint(tmp_path, "qwen3_moe")
    flags = "--device", device, "--kt-cpuinfer", 1, "--expert-format", "int8"
    found = lines("overhead", model, *flags, "--batch", "1,3", "--rounds", 3, "--output-tokens", 200)
    assert [line["batch"] for line in found] == [1, 3] and all(line["device"].startswith(device) for line in found)
    assert all(0 < line["least_share"] <= line["share"] <= line["most_share"] for line in found)
