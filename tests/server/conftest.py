from importlib.util import find_spec

import pytest

from tests.server.serving import ADMIN_KEY, API_KEY, ENDLESS_CONTEXT, Server
from tests.support.adapters import write_random_adapter
from tests.support.checkpoints import write_random_checkpoint


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return write_random_checkpoint(folder, "qwen3_moe", max_position_embeddings=ENDLESS_CONTEXT)


@pytest.fixture(scope="session")
def server(tiny_model):
    with Server(tiny_model, "--max-total-tokens", ENDLESS_CONTEXT) as server:
        yield server.ready()
        assert "Traceback" not in server.output


@pytest.fixture(scope="session")
def adapter_folders(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    on_attention = write_random_adapter(folder / "attention", tiny_model, rank=4, seed=1, targets="self_attn")
    return [str(on_attention), str(write_random_adapter(folder / "all", tiny_model, rank=6, seed=2))]


@pytest.fixture(scope="session")
def managed(tiny_model, adapter_folders):
    """A server with keys, a log, an adapter, gRPC, and room for two requests that run and three that wait."""
    flags = ["--api-key", API_KEY, "--admin-api-key", ADMIN_KEY, "--served-model-name", "tiny:v1", "--log-requests"]
    flags += ["--max-running-requests", 2, "--max-queued-requests", 3, "--max-total-tokens", ENDLESS_CONTEXT]
    flags += ["--chunked-prefill-size", 32, "--lora-paths", f"first={adapter_folders[0]}", "--log-level", "info"]
    flags += ["--speculative-num-draft-tokens", 3]  # a tuned depth follows the clock, and the rounding follows that
    flags += ["--grpc-port", 0] if find_spec("smg_grpc_proto") else []
    with Server(tiny_model, *flags, key=ADMIN_KEY) as server:
        yield server.ready()
        assert "Traceback" not in server.output
        assert "lost track" not in server.output
