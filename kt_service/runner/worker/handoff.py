"""The time of one hand-off to the sidecar and back, for a row that chooses no expert."""

import time

import torch

from kt_service.runner.offload.link import ExpertLink
from kt_service.runner.worker.recorder import Recorder


@torch.inference_mode()
def handoff_seconds(link: ExpertLink, top_k: int, device: torch.device, trips: int = 100, rounds: int = 20) -> float:
    """On a GPU, inside a CUDA graph."""
    x = torch.zeros(1, link.arena.layout.hidden, dtype=torch.bfloat16, device=device)
    ids = torch.full((1, top_k), -1, dtype=torch.int32, device=device)
    weights = ids.float()

    def hand_off() -> torch.Tensor:
        for _ in range(trips):
            link.submit(0, x, ids, weights)
            sums = link.wait()
        return sums

    link.begin_step()
    recorder = Recorder(device) if device.type == "cuda" else None
    run, times = recorder.record(hand_off) if recorder else hand_off, []
    for _ in range(rounds):
        start = time.perf_counter()
        run().cpu()
        times.append(time.perf_counter() - start)
    link.end_step()
    del run  # before its recorder's pool
    return min(times) / trips
