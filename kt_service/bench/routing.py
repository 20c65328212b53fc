"""Records which experts a model chooses on a text, for `model --routing` and `resident`."""

from argparse import ArgumentParser, Namespace
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from kt_service.bench.inputs import read_tokens, save_trace
from kt_service.bench.report import positive, report
from kt_service.bench.trials import trial_core
from kt_service.checkpoint.families import read_config
from kt_service.common.errors import StartError
from kt_service.common.records import Request, SamplingParams
from kt_service.common.settings import Settings
from kt_service.sidecar.preflight import find_servable_model

if TYPE_CHECKING:
    from torch import Tensor

WINDOW_TOKENS = 1024  # the text is read in independent windows


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text (default: from the Python manual)")
    parser.add_argument("--tokens", type=positive, default=4096, metavar="N", help="most tokens of the text to read")
    parser.add_argument("--output", type=Path, required=True, metavar="TRACE")


def run(args: Namespace) -> None:
    settings: Settings = replace(args.settings, disable_cuda_graph=True)
    if not args.output.parent.is_dir():
        raise StartError(f"{args.output.parent} is not a folder; give another --output")
    folder = find_servable_model(settings)
    token_ids = read_tokens(folder, args.text, args.tokens, settings.trust_remote_code)
    chosen: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    def note(layer: int, ids: "Tensor") -> "Tensor":
        chosen[layer].append(ids.cpu().numpy().copy())
        return ids

    with trial_core(settings, folder, note) as core:
        window = min(WINDOW_TOKENS, core.info.context_length)
        for first in range(0, len(token_ids), window):
            core.add(Request("text", token_ids[first : first + window], SamplingParams(max_tokens=0)))
            while not core.idle:
                core.step()
    trace = np.stack([np.concatenate(parts) for parts in chosen.values()], 1)
    save_trace(args.output, trace, read_config(folder).num_experts)
    report([dict(zip(("tokens", "layers", "top_k"), trace.shape, strict=True))], args.json)
