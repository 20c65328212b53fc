"""The processes that share one model: their messages, their collectives, and what happens when one dies."""

from kt_service.runner.distributed.channel import Descriptor
from kt_service.runner.distributed.collectives import ranks_per_device
from kt_service.runner.distributed.group import Group
from kt_service.runner.distributed.members import Follower, Leader

__all__ = ["Descriptor", "Follower", "Group", "Leader", "ranks_per_device"]
