"""The pool's accounting, with a cache that only counts its bytes."""

from dataclasses import replace
from random import Random

import pytest
import torch

from kt_service.runner.distributed.group import Group
from kt_service.runner.offload.executors import ExpertPlan
from kt_service.runner.offload.stream import Stream
from kt_service.runner.scheduler.groups import FULL, STATE, CacheSize
from kt_service.runner.worker.device_memory import DeviceMemory, Region
from kt_service.runner.worker.memory import MemoryPlan
from kt_service.runner.worker.pool import (
    GROWTH_BYTES,
    MAX_PATIENCE_STEPS,
    PAGE_PATIENCE_STEPS,
    PATIENCE_STEPS,
    Pool,
    Use,
)

MIB = 1 << 20
SIZE, EXPERT = 4096 * MIB, 3 * MIB
PLAN = MemoryPlan(CacheSize(0, 0, 0), 0, ExpertPlan(), pool_bytes=SIZE)
DECODE = {FULL: 1, STATE: 1, Use.LAYERS: 64 * MIB, Use.STAGING: 0}
PROMPT = {Use.LAYERS: 512 * MIB, Use.STAGING: 128}


class Rig(DeviceMemory):
    """The memory and the cache in one. Its tensors have no bytes, and it checks every change as it happens."""

    def __init__(self, plan=PLAN, all_slots=2000):
        super().__init__(torch.device("meta"))
        self.capacity, self.is_busy, self.regions, self.in_torch = 0, False, [], 0
        self.allow(SIZE, 1)
        self.pool = pool = Pool(self, plan, Stream(self.device), lambda: setattr(self, "is_busy", False), Group())
        if plan.pool_bytes:
            pool.new_bank(all_slots * EXPERT)
            pool.fill_with(self, None)
        for _ in range(4):
            pool.new_tensor(FULL, (1024, 16, 4096), torch.bfloat16)  # 16 pages to a piece
            pool.new_tensor(STATE, (40, 3 * MIB), torch.float32)
        pool.new_tensor(Use.STAGING, (128, EXPERT), torch.uint8)
        pool.reset(DECODE)

    def new_region(self, size, piece_bytes):
        rig = self

        class Checked(Region):
            def resize(self, size):
                assert not rig.is_busy or self.bytes_for(size) >= self.mapped
                super().resize(size)
                assert rig.pool.mapped + rig.in_torch <= SIZE and rig.capacity <= rig.regions[0].mapped

        self.regions.append(Checked(torch.empty(size, dtype=torch.uint8, device="meta"), piece_bytes))
        return self.regions[-1]

    def temporary_bytes(self):
        return self.in_torch

    def trim(self, is_at_rest):
        self.in_torch = 0

    def cap_torch(self, mapped, coming):
        self.torch_cap = SIZE - mapped - coming

    @property
    def slots(self):
        return self.capacity // EXPERT

    def resize(self, capacity):
        assert capacity <= self.regions[0].mapped
        self.capacity, self.is_busy = capacity, True  # it moves experts down

    def step(self, needs=DECODE, count=1):
        for _ in range(count):
            self.pool.need(needs := DECODE | needs)
            if self.regions:
                sizes = [region.mapped for region in self.regions[1:]]
                wanted = [needs[FULL] * MIB // 8, needs[STATE] * 12 * MIB] * 4 + [needs[Use.STAGING] * EXPERT]
                assert all(size >= least for size, least in zip(sizes, wanted, strict=True))
                assert self.pool.mapped + needs[Use.LAYERS] <= SIZE
            self.is_busy, self.in_torch = True, max(self.in_torch, self.torch_cap)  # torch keeps all it may
            self.pool.poll()


def test_experts_have_all_but_a_decode_step_and_the_first_pieces():
    first_pieces = 4 * (2 + 12) * MIB + 32 * MIB
    assert Rig().slots == (SIZE - 64 * MIB - first_pieces) // (32 * MIB) * 32 * MIB // EXPERT


def test_a_prompt_takes_memory_at_once_and_gives_it_back_after_some_steps():
    rig = Rig()
    most = rig.slots
    rig.step(PROMPT)
    assert (most - rig.slots) * EXPERT == pytest.approx((448 + 352) * MIB, abs=EXPERT)
    rig.step(count=PATIENCE_STEPS - 1)
    assert rig.slots < most
    rig.step()
    assert rig.slots == most


def test_a_large_return_is_mapped_beside_the_next_steps():
    rig = Rig()
    most, bank = rig.capacity, rig.regions[0]
    rig.step({Use.LAYERS: 3584 * MIB})
    least, sizes = rig.capacity, []
    rig.step(count=PATIENCE_STEPS - 1)
    for _ in range(4):
        rig.step()
        sizes.append((bank.mapped - least, rig.capacity - least))
    assert sizes == [*((parts * GROWTH_BYTES, GROWTH_BYTES) for parts in (1, 2, 3)), (most - least, most - least)]
    assert rig.pool.changes == 3  # each waits for the device


@pytest.mark.parametrize("needed", [1024 * MIB, 2048 * MIB, 3072 * MIB])
def test_a_prompt_may_come_while_the_bank_grows(needed):
    rig, other = Rig(), Rig()
    rig.step({Use.LAYERS: 3584 * MIB})
    rig.step(count=PATIENCE_STEPS + 1)
    for each in (rig, other):
        each.step({Use.LAYERS: needed})
    assert rig.capacity == rig.regions[0].mapped == other.capacity


def test_steady_work_moves_no_memory():
    rig = Rig()
    rig.step(PROMPT | {STATE: 9})
    changes = rig.pool.changes
    for turn in range(30):  # short answers, and a snapshot that comes and goes
        rig.step(PROMPT | {STATE: 9 if turn % 3 == 0 else 2, FULL: 1 + turn // 2})
        rig.step({STATE: 2, FULL: 1 + turn // 2}, count=PATIENCE_STEPS - 1)
    assert rig.pool.changes == changes


def test_memory_that_is_soon_needed_again_stays_longer_until_the_answers_grow():
    rig = Rig()
    most = rig.slots

    def changes_in_turns(answer_steps):
        before = rig.pool.changes
        for _ in range(10):
            rig.step(PROMPT)
            rig.step(count=answer_steps)
        return rig.pool.changes - before

    assert changes_in_turns(20) == 9 and changes_in_turns(20) == 0
    assert changes_in_turns(100) == 19
    rig.step(PROMPT)
    rig.step(count=PATIENCE_STEPS)
    assert rig.slots == most


def test_pages_come_back_once_they_have_been_free_for_a_while():
    rig = Rig()
    most = rig.slots
    rig.step({FULL: 1024, STATE: 40})
    assert (most - rig.slots) * EXPERT == pytest.approx((504 + 39 * 48) * MIB, abs=32 * MIB)
    rig.step(count=PAGE_PATIENCE_STEPS + 2)  # the bank grows in three parts
    assert rig.slots == most


def test_random_needs_never_pass_the_size():
    rig, random = Rig(), Random(0)
    most = rig.slots
    for _ in range(300):
        limits = {FULL: 1024, STATE: 40, Use.LAYERS: 1024 * MIB, Use.STAGING: 128}
        needs = {use: random.randint(1, limit) for use, limit in limits.items() if random.random() < 0.5}
        rig.step(needs, count=random.choice([1, 3, 60]))
    rig.step(count=MAX_PATIENCE_STEPS + 1)
    assert rig.pool.changes > 30 and most - rig.slots < 96 * MIB / EXPERT


def test_the_cache_stays_between_its_first_piece_and_all():
    rig = Rig(all_slots=100)
    assert rig.slots == 100
    rig.pool.need({Use.RECEIVING: SIZE})
    assert rig.slots == 10


def test_experts_give_way_to_another_program_and_come_back(monkeypatch):
    monkeypatch.setattr("kt_service.runner.worker.pool.LOOK_SECONDS", 0)
    rig = Rig()
    most = rig.slots
    for size, slots in ((SIZE - 960 * MIB, most - 320), (SIZE, most)):
        rig.allow(size, 1)
        rig.pool.need(DECODE)
        changes = rig.pool.changes
        rig.pool.need(DECODE)
        assert (rig.slots, rig.pool.changes) == (slots, changes)


def test_the_cache_stays_as_it_is_where_the_gpu_refuses_more(monkeypatch):
    rig = Rig()
    rig.step(PROMPT)
    bank, few = rig.regions[0], rig.slots
    resize, mapped = bank.resize, bank.mapped

    def refuse(size):
        if size > mapped:
            raise torch.OutOfMemoryError
        resize(size)

    monkeypatch.setattr(bank, "resize", refuse)
    rig.step(count=PATIENCE_STEPS + 1)
    assert rig.slots == few and rig.regions[-1].mapped == 32 * MIB


def test_mem_fraction_static_bounds_all_but_temporary_tensors():
    rig = Rig(replace(PLAN, static_bytes=2048 * MIB))
    for needs in (DECODE, PROMPT, {STATE: 20}):
        rig.step(needs)
        assert 2016 * MIB <= rig.pool.mapped <= 2048 * MIB


def test_nothing_changes_hands_where_the_plan_fixes_the_experts():
    rig = Rig(replace(PLAN, pool_bytes=0))
    changes = rig.pool.changes
    rig.step(PROMPT | {FULL: 1024})
    rig.step(count=PAGE_PATIENCE_STEPS + 1)
    assert not rig.regions and rig.pool.changes == changes
