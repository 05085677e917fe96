"""The planner's passes, in order: `lower`, `push_down`, `partition`, `assign_executors` and `fuse`."""
