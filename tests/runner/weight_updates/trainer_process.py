"""A trainer as those for SGLang are written: `trainer_process.py FOLDER PORT WORLD_SIZE NAME...`.

It has a default group of its own, forms the update group with torch's helper, and broadcasts when it reads a line.
"""

import sys
from datetime import timedelta
from pathlib import Path

from safetensors.torch import load_file
from torch import distributed
from torch.distributed import distributed_c10d as c10d

GROUP, PATIENCE = "weight_update_group", timedelta(seconds=120)

if __name__ == "__main__":
    folder, port, size, *names = sys.argv[1:]
    weights = {name: t for path in Path(folder).glob("*.safetensors") for name, t in load_file(path).items()}
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    print("loaded", flush=True)
    store, rank, members = next(c10d.rendezvous(f"tcp://127.0.0.1:{port}", 0, int(size), timeout=PATIENCE))
    store = distributed.PrefixStore(GROUP, store)
    group, _ = c10d._new_process_group_helper(members, rank, [], "gloo", store, group_name=GROUP, timeout=PATIENCE)
    c10d._world.pg_group_ranks[group] = {number: number for number in range(members)}
    input()
    for handle in [distributed.broadcast(weights[name], 0, group, async_op=True) for name in names]:
        handle.wait()
    input()
    distributed.destroy_process_group(group)
