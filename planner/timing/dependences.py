"""Finds which nodes of a layout must wait for which, from the words that they read and write."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from convloom.planner.mapping.schedule import Node, Place


class _Access(NamedTuple):
    words: range
    node: Node
    is_write: bool

    def replaces(self, earlier: "_Access") -> bool:
        """Whether to wait for this is as good. A write follows all that it covers, and a read those of its queue."""
        if earlier.words.start < self.words.start or earlier.words.stop > self.words.stop:
            return False
        return self.is_write or (
            not earlier.is_write and len(self.node.queues) == 1 and earlier.node.queues == self.node.queues
        )


class Dependences:
    """Of nodes in an order that is right if each waits for the one before."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.needed: dict[Node, set[Node]] = {}  # the nodes that must be over before each starts
        self.followed: dict[Node, set[Node]] = {}  # and those that must just have started
        self.successors = defaultdict[Node, list[Node]](list)
        self._accesses = defaultdict[Hashable, list[_Access]](list)  # by memory
        last_in_queue: dict[Hashable, Node] = {}
        for node in nodes:
            self._add_accesses(node)
            self.followed[node] = {last_in_queue[queue] for queue in node.queues if queue in last_in_queue}
            last_in_queue |= dict.fromkeys(node.queues, node)
            for predecessor in self.predecessors(node):
                self.successors[predecessor].append(node)
        # The nodes that another engine waits for.
        self.signalling = {
            needed for node in nodes for needed in self.needed[node] if needed.owner.engine != node.owner.engine
        }

    def predecessors(self, node: Node) -> set[Node]:
        return self.needed[node] | self.followed[node]

    def _add_accesses(self, node: Node) -> None:
        accesses = [(memory, _Access(words, node, False)) for memory, words in node.reads]
        accesses += [(memory, _Access(words, node, True)) for memory, words in node.writes]
        conflicting = set()
        for memory, (words, _, is_write) in accesses:
            for earlier_words, earlier, was_write in self._accesses[memory]:
                if (is_write or was_write) and earlier_words.start < words.stop and words.start < earlier_words.stop:
                    conflicting.add(earlier)
        # What one of them has waited for needs no second wait.
        self.needed[node] = conflicting.difference(*(self.needed[earlier] for earlier in conflicting))
        for memory, access in accesses:
            self._accesses[memory] = [earlier for earlier in self._accesses[memory] if not access.replaces(earlier)]
            self._accesses[memory].append(access)


def overlap(places: Sequence[Place], others: Sequence[Place]) -> bool:
    return any(
        memory == other_memory and words.start < other_words.stop and other_words.start < words.stop
        for memory, words in places
        for other_memory, other_words in others
    )
