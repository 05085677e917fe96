"""Layer 6: executors, which run tasks on threads, in processes or on Ray."""
