"""Engine cores in which a small model's experts share a small pool with everything else."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest.mock import patch

from kt_service.common.records import Request, SamplingParams
from kt_service.runner.core import engine_core
from kt_service.runner.worker import memory, pool
from tests.runner.distributed import groups
from tests.support.loops import complete
from tests.support.simulated_gpu import gpu_loop

OPTIONS = {"kt_num_gpu_experts": 1, "kt_gpu_prefill_token_threshold": 48, "chunked_prefill_size": 40}
OPTIONS |= {"max_lora_rank": 20, "max_loras_per_batch": 2, "skip_server_warmup": True, "max_total_tokens": 512}
OPTIONS |= {"gpu_pull_share": 0.5}
STAGING_SLOTS = 2


@contextmanager
def pooled_plans(gpu):
    planner, piece = memory.plan_with_adapters, 2 << 20 if gpu == "cuda" else 4096

    def plan(*arguments):
        fixed = planner(*arguments)
        experts = replace(fixed.experts, resident_slots=0, staging_slots=STAGING_SLOTS)
        return replace(fixed, experts=experts, pool_bytes=1 << 40)

    sizes = {"PIECE_BYTES": piece, "LARGE_PIECE_BYTES": piece, "MIN_RETURN_BYTES": 1}
    with (
        patch.object(memory, "plan_with_adapters", plan),
        patch.object(engine_core, "COMPACTION_STEPS", 3),
        patch.multiple(pool, PATIENCE_STEPS=2, MAX_PATIENCE_STEPS=2, PAGE_PATIENCE_STEPS=3, **sizes),
    ):
        yield


def follow_pooled(on_ready, **arguments):
    with pooled_plans("simulated"):
        groups.follow_in_simulation(on_ready, **arguments)


@contextmanager
def pooled_loop(gpu, folder, slots, ranks=1, **options):
    """The pool has room for so many slots beside a short answer. `core.sizes` lists each number since."""
    with ExitStack() as stack:
        stack.enter_context(pooled_plans(gpu))
        if ranks == 1:
            core = stack.enter_context(gpu_loop(gpu, folder, **OPTIONS | options))
        else:
            stack.enter_context(patch.object(groups, "follow_in_simulation", follow_pooled))
            core = stack.enter_context(groups.group_loop(gpu, folder, ranks, **OPTIONS | options))
        answer_shortly(core)
        squeeze(core, slots)
        yield core


def answer_shortly(core):
    complete(core, Request("short", [7], SamplingParams(max_tokens=12, ignore_eos=True)))


def squeeze(core, slots):
    runner, resident = core.runner, core.runner.executors.resident
    [(bank, _)], resize = runner.pool._bank.regions, resident.resize
    size = runner.pool.mapped - bank.mapped + bank.bytes_for(resident.classes.bank_bytes(slots))
    runner.pool._plan = replace(runner.plan, static_bytes=size)
    runner.pool._order(runner.pool._peaks, True)
    core.sizes = [resident.classes.slots_in(resident.capacity)]
    resident.resize = lambda size: (core.sizes.append(resident.classes.slots_in(size)), resize(size))
