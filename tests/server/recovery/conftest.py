import pytest

from tests.server.serving import ENDLESS_CONTEXT
from tests.support.adapters import write_random_adapter
from tests.support.checkpoints import write_random_checkpoint


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return write_random_checkpoint(folder, "qwen3_moe", max_position_embeddings=ENDLESS_CONTEXT)


@pytest.fixture(scope="session")
def adapters(model, tmp_path_factory):
    """Their folders by name. Each changes the routed experts and the rest."""
    root, names = tmp_path_factory.mktemp("adapters"), ("first", "later", "late")
    return {name: write_random_adapter(root / name, model, seed=seed) for seed, name in enumerate(names)}
