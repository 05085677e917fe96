"""One benchmark case for each source and stage. Importing a submodule registers its cases."""

from benchmarks.workloads.stages import batches, functions, language, orders, sources, tables
from benchmarks.workloads.stages.common import workload

__all__ = ["batches", "functions", "language", "orders", "sources", "tables", "workload"]
