import pytest

from tests.bench.test_commands import lines
from tests.support.checkpoints import write_random_checkpoint


@pytest.mark.long
def test_it_kills_each_process_and_only_that_one_is_restarted(tmp_path):
    model = write_random_checkpoint(tmp_path, "qwen3_moe", max_position_embeddings=20_000)
    found = lines("recovery", model, "--device", "cpu")
    assert [(line["victim"], line["restarted"]) for line in found] == [("sidecar", "sidecar"), ("runner", "runner")]
    assert all(line["same_tokens"] and line["error_s"] < line["resumed_s"] for line in found)
