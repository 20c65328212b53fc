"""Triton compiles a kernel anew for other constants and alignments. A request must find them all compiled."""

import json
from importlib.resources import files
from unittest.mock import Mock

import pytest
import torch

from kt_service.checkpoint.weights import open_checkpoint
from kt_service.runner.kernels.gpu.backend import TritonBackend
from kt_service.runner.layers.loader import Loader
from kt_service.runner.models import load_model
from kt_service.runner.worker.inputs import made_up_chunk, made_up_prompts, make_batch, slots_of
from tests.runner.kernels.triton_harness import variants_launched
from tests.support.checkpoints import write_config

META = torch.device("meta")
STEP_ROWS = 2048
SHAPES = {  # one layer of each kind
    "qwen3-30b": {"num_hidden_layers": 1},
    "gpt-oss-120b": {"num_hidden_layers": 2},
    "qwen3.5-35b": {"num_hidden_layers": 4},
    "qwen3.8-flash-next": {"num_hidden_layers": 4},
    "deepseek-v3": {"num_hidden_layers": 1, "first_k_dense_replace": 0},
    "deepseek-v4-flash": {"num_hidden_layers": 3, "num_hash_layers": 0, "compress_ratios": [0, 4, 128]},
}
# Each chunk's start and rows.
STEPS = [
    *([(start, rows)] for start in (0, 20001) for rows in (1, 2, 5, 16, 17, 33, 64, 65, 160, 257, STEP_ROWS)),
    *([(700, 1)] * rows for rows in (2, 3, 16, 70)),
    [(31, 1), (4000, 1), (9, 1), (0, 7), (5000, 3), (300, 1), (33, 1000)],
]


@pytest.mark.parametrize(
    ("shape", "dense_format"),
    [
        *(pytest.param(shape, "auto", marks=[pytest.mark.long] * (shape != "deepseek-v3")) for shape in SHAPES),
        *(pytest.param(shape, "int8", marks=pytest.mark.long) for shape in ("qwen3.5-35b", "deepseek-v3")),
    ],
)
def test_the_warm_up_compiles_every_kernel_of_the_layers(tmp_path, shape, dense_format):
    config = json.loads((files("kt_service.bench") / f"shapes/{shape}.json").read_text())
    config.get("text_config", config).update(SHAPES[shape])
    if dense_format == "int8":
        config.pop("quantization_config", None)
    loader = Loader(
        open_checkpoint(write_config(tmp_path, config), "dummy"), TritonBackend(META), dense_format=dense_format
    )
    model = load_model(loader)
    loader.targets.store.allocate(4, 64)
    groups = list({group for layer in model.layers for group in layer.mixer.page_bytes})
    for layer in model.layers:
        layer.mixer.allocate(dict.fromkeys(groups, 1))

    def variants_of(steps):
        experts = Mock(wait=lambda: experts.submit.call_args.args[1].float())
        with variants_launched() as variants:
            for chunks in steps:
                step = make_batch(chunks, groups, experts, META, slots=slots_of(chunks, META))
                rows = torch.empty(len(step.token_ids), loader.config.hidden_size, dtype=torch.bfloat16, device=META)
                step.ngram_rows.update(dict.fromkeys(loader.checkpoint.tables, rows.clone))
                residual, delta = model.embed(step).to(META), None  # the table is on the host
                for layer in model.layers:
                    delta = layer.feed(residual, layer.mix(residual, delta, step), step)
        return variants

    warm = variants_of([chunk] for chunk in made_up_prompts(STEP_ROWS, groups, slot=1))
    served = variants_of([made_up_chunk(*chunk, groups, slot=2) for chunk in step] for step in STEPS)
    served |= variants_of([made_up_chunk(20001, rows, groups)] for rows in (1, 3, 8))
    assert served and sorted(served - warm) == []
