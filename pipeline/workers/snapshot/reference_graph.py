"""The objects that a breadth-first traversal has found, and the references between them.

Each object is a node of the graph, except that a record (an element of a long container) shares its container's node.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from pipeline.workers.snapshot.user_code import SCALAR_TYPES


class ReferenceGraph:
    """A queue of objects to visit, which records the current referrer of each object that is added."""

    def __init__(self) -> None:
        self._queue: deque[tuple[object, int | None]] = deque()
        self._visited_values: list[object] = []  # kept alive, so that no id is reused
        self._nodes_by_id: dict[int, int] = {}
        self._referrers_by_node: defaultdict[int, set[int | None]] = defaultdict(set)
        self._referrer: int | None = None

    def has_queued_values(self) -> bool:
        return bool(self._queue)

    def set_referrer(self, value: object) -> None:
        """Attribute the objects that are added next to `value`, or to no object if `value` is not visited."""
        self._referrer = self._nodes_by_id.get(id(value))

    def enqueue_values(self, values: Iterable[object]) -> None:
        """Add the `values` that are not scalars to the queue."""
        self._queue.extend((value, self._referrer) for value in values if type(value) not in SCALAR_TYPES)

    def iter_queued_values(self) -> Iterator[Any]:
        """Empty the queue, and yield the objects that were not visited before."""
        while self._queue:
            value, referrer = self._queue.popleft()
            is_new = self.mark_visited(value)
            self._referrers_by_node[self._nodes_by_id[id(value)]].add(referrer)
            if is_new:
                yield value

    def mark_visited(self, value: object) -> bool:
        """Mark `value` as visited, and return whether it was not."""
        if id(value) in self._nodes_by_id:
            return False
        self._nodes_by_id[id(value)] = id(value)
        self._visited_values.append(value)
        return True

    def mark_records_visited(self, records: Collection[object]) -> list[Any]:
        """Mark `records` as visited parts of the current referrer, and return those that were not visited."""
        nodes_by_id = self._nodes_by_id
        unvisited = {id(record): record for record in records if id(record) not in nodes_by_id}
        nodes_by_id.update(dict.fromkeys(unvisited, self._referrer or 0))
        self._visited_values += unvisited.values()
        if len(unvisited) < len(records):
            for node in {nodes_by_id[id(record)] for record in records}:
                self._referrers_by_node[node].add(self._referrer)
        return list(unvisited.values())

    def find_ancestor_ids(self, values: Iterable[object]) -> set[int]:
        """Return the ids of the nodes of `values`, and of all the objects from which those are reachable."""
        ancestor_ids: set[int] = set()
        pending = [self._nodes_by_id.get(id(value)) for value in values]
        while pending:
            node = pending.pop()
            if node is not None and node not in ancestor_ids:
                ancestor_ids.add(node)
                pending += self._referrers_by_node.get(node, ())
        return ancestor_ids
