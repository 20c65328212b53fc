"""The pages that outlive their sequences, in a radix tree whose every edge is one page of tokens."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kt_service.common.records import PAGE_TOKENS
from kt_service.runner.scheduler.groups import CacheGroup, PagePool

Pages = list[tuple[CacheGroup, int]]


class Root(NamedTuple):
    """Sequences share pages only under the same one."""

    adapter: int  # the id of the one that computed them; 0 for the base model
    salt: str | None


@dataclass(eq=False, slots=True)
class Node:
    root: int  # the adapter of its root
    key: tuple["Node | Root", bytes]  # its parent or its root, and its tokens
    pages: Pages  # those that end where it does
    users: int = 0


class PrefixTree:
    """A sequence holds a whole path from the root, and lets go of it tip first. So the node that has been unused for
    longest is always a leaf, and every unused node can be evicted.

    A node may have a snapshot: copies of the pages that a sequence would go on writing to, or drop, after that point.
    """

    def __init__(self, pools: Mapping[CacheGroup, PagePool]) -> None:
        self._pools = pools
        self._nodes: dict[tuple[Node | Root, bytes], Node] = {}
        self.unused: OrderedDict[Node, None] = OrderedDict()  # this and the next: least recently used first
        self.snapshots: OrderedDict[Node, Pages] = OrderedDict()
        self.page_counts: Counter[CacheGroup] = Counter()

    @property
    def nodes_in_use(self) -> int:
        return len(self._nodes) - len(self.unused)

    def match(self, root: Root, tokens: list[int]) -> list[Node]:
        """The longest path that the tokens begin with."""
        path: list[Node] = []
        parent: Node | Root = root
        for edge in _edges(tokens):
            if (node := self._nodes.get((parent, edge))) is None:
                break
            path.append(parent := node)
        return path

    def grow(self, root: Root, path: list[Node], tokens: list[int], pages: Pages) -> Node:
        """Extends a held path by one page of tokens. If the tree had them already, `pages` stay the caller's."""
        [edge] = _edges(tokens)
        key = path[-1] if path else root, edge
        if (node := self._nodes.get(key)) is None:
            node = self._nodes[key] = Node(root.adapter, key, self._adopt(pages))
        self.hold([node])
        path.append(node)
        return node

    def hold(self, path: list[Node]) -> None:
        for node in path:
            if not node.users:
                self.unused.pop(node, None)
            node.users += 1

    def let_go(self, path: list[Node]) -> None:
        for node in reversed(path):
            node.users -= 1
            if not node.users:
                self.unused[node] = None

    def keep_snapshot(self, node: Node, pages: Pages) -> None:
        self.drop_snapshot(node)
        self.snapshots[node] = self._adopt(pages)

    def drop_snapshot(self, node: Node) -> None:
        self._free(self.snapshots.pop(node, []))

    def evict_node(self) -> None:
        """Without an unused one, a snapshot: it may hold a part of a page that is wider than a node."""
        if self.unused:
            self._drop(next(iter(self.unused)))
        else:
            self.evict_snapshot()

    def evict_snapshot(self) -> None:
        assert self.snapshots, "CacheSize has made a pool too small"
        self.drop_snapshot(next(iter(self.snapshots)))

    def clear(self, adapter: int | None = None) -> None:
        """Evicts what is unused of that adapter, or of all."""
        for node in [node for node in self.unused if adapter in (None, node.root)]:
            self._drop(node)

    def _drop(self, node: Node) -> None:
        del self.unused[node], self._nodes[node.key]
        self.drop_snapshot(node)
        self._free(node.pages)

    def _adopt(self, pages: Pages) -> Pages:
        for group, _ in pages:
            self.page_counts[group] += 1
        return pages

    def _free(self, pages: Pages) -> None:
        for group, page in pages:
            self.page_counts[group] -= 1
            self._pools[group].give_back(page)


def _edges(tokens: Iterable[int]) -> Iterator[bytes]:
    """Unsigned, so that a stand-in token, which is negative, cannot enter a key unnoticed."""
    packed = array("I", tokens)
    data, size = packed.tobytes(), PAGE_TOKENS * packed.itemsize
    return (data[end - size : end] for end in range(size, len(data) + 1, size))
