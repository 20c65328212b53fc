"""The processes that share one model: their messages, their collectives, and what happens when one dies."""

from kt_service.ranks.channel import Descriptor
from kt_service.ranks.collectives import ranks_per_device
from kt_service.ranks.group import Group
from kt_service.ranks.members import Follower, Leader

__all__ = ["Descriptor", "Follower", "Group", "Leader", "ranks_per_device"]
