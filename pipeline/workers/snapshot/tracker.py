"""Finding the objects and variables that a worker's code can reach, and their changes.

A watch detects changes to one object. A `Patch` repeats a change on a worker's copy.
"""

from pipeline.workers.snapshot.data_tracker import DataTracker
from pipeline.workers.snapshot.definition_tracker import DefinitionTracker, is_definition
from pipeline.workers.snapshot.pickler import PicklingContext
from pipeline.workers.snapshot.reference_graph import ReferenceGraph
from pipeline.workers.snapshot.variables import write_globals
from pipeline.workers.snapshot.watches import Patch


class ObjectTracker:
    """Follows references from the objects that are sent to workers, breadth first.

    `collect_changes` requires `tracks_changes`, which costs one pass over all the data that is found.
    """

    def __init__(self, context: PicklingContext, *, tracks_changes: bool) -> None:
        self._graph = ReferenceGraph()
        self._definition_tracker = DefinitionTracker(self._graph, context)
        self._data_tracker = DataTracker(self._graph, tracks_changes=tracks_changes)
        self.shared_values = self._data_tracker.shared_values

    def track_value(self, value: object) -> list[Patch]:
        """Start tracking `value`, and return the assignments to the variables of imported modules."""
        self._graph.enqueue_values([value])
        return [patch for patch in self._collect_assignments() if patch.write is not write_globals]

    def collect_changes(self) -> list[Patch]:
        """Return the patches for the changes since the previous call, and track the new values.

        Raises:
            UnpatchableChangeError: Only a new snapshot can represent a change.
        """
        watches = [*self._definition_tracker.watches, *self._data_tracker.watches]
        patches = [patch for watch in watches if (patch := watch.poll_change())]
        for record_watch in self._data_tracker.record_watches:
            patches += record_watch.poll_changes()
        state_patches = self._collect_state_patches(patches)
        for patch in patches:
            self._graph.set_referrer(patch.target)
            self._data_tracker.enqueue_contents(patch.value)
        return self._collect_assignments() + patches + state_patches

    def _collect_state_patches(self, patches: list[Patch]) -> list[Patch]:
        """Return a patch for each object with custom pickling that has changed or refers to changed data.

        Patching only that data is not enough, because unpickling may have copied it or derived values from it.
        """
        watches = self._data_tracker.reduction_watches
        changed_values = [watch.instance for watch in watches if watch.has_changed()]
        changed_values += [patch.target for patch in patches if not is_definition(patch.target)]
        outdated_ids = self._graph.find_ancestor_ids(changed_values)
        outdated_watches = [watch for watch in watches if id(watch.instance) in outdated_ids]
        state_patches = []
        for watch in reversed(outdated_watches):  # as in unpickling, an object's parts come first
            state_patches.append(watch.make_patch())
            self._graph.set_referrer(watch.instance)
            self._data_tracker.enqueue_retained_parts(watch)
        return state_patches

    def _collect_assignments(self) -> list[Patch]:
        """Alternate between objects and variables, because each can lead to more of the other."""
        patches: list[Patch] = []
        while True:
            for value in self._graph.iter_queued_values():
                self._visit_value(value)
            self._graph.set_referrer(None)
            patches += self._definition_tracker.poll_variables()
            if not self._graph.has_queued_values():
                return patches + self._definition_tracker.make_variable_checks()

    def _visit_value(self, value: object) -> None:
        if is_definition(value):
            self._graph.set_referrer(None)  # unpickling an instance copies no variable of its class
            self._definition_tracker.visit_definition(value)
        else:
            self._graph.set_referrer(value)
            self._data_tracker.visit_value(value)
