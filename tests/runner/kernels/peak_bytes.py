import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class PeakBytes(TorchDispatchMode):
    """Of the tensors made inside it."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        given, made = (
            {id(x.untyped_storage()): x.untyped_storage() for x in tree_leaves(tree) if isinstance(x, torch.Tensor)}
            for tree in ((args, kwargs), result)
        )
        for key in made.keys() - given.keys():
            self.live[key] = made[key].nbytes()
            weakref.finalize(made[key], self.live.pop, key, None)
        self.peak = max(self.peak, sum(self.live.values()))
        return result
