"""Layer 8: statistics, the plan as a table, progress and stall reports."""
