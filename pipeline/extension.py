"""The engine's internals that `stages` uses. It imports them from here and from no other module."""

from importlib import import_module
from typing import TYPE_CHECKING

from pipeline.api.pipeline import Pipeline as Pipeline
from pipeline.api.pipeline import Stage as Stage
from pipeline.api.pipeline import TypePreservingStage as TypePreservingStage
from pipeline.api.priority_queue import PriorityQueue as PriorityQueue
from pipeline.api.state_merging import merge_states as merge_states
from pipeline.data.bitmap import Bitmap as Bitmap
from pipeline.data.bitmap import iter_block_ranges as iter_block_ranges
from pipeline.data.bounded_heap import Entry as Entry
from pipeline.data.chunk import Chunk as Chunk
from pipeline.data.chunk import ChunkStream as ChunkStream
from pipeline.data.chunk import GroupedChunk as GroupedChunk
from pipeline.data.chunk import concat_chunks as concat_chunks
from pipeline.data.columns import Columns as Columns
from pipeline.data.columns import RowBlock as RowBlock
from pipeline.data.columns import RowLog as RowLog
from pipeline.data.columns import Samples as Samples
from pipeline.data.columns import take_samples as take_samples
from pipeline.data.copying import SCALAR_TYPES as SCALAR_TYPES
from pipeline.data.copying import TEXT_TYPES as TEXT_TYPES
from pipeline.data.copying import Ownership as Ownership
from pipeline.data.copying import SampleCopier as SampleCopier
from pipeline.data.copying import copy_sample as copy_sample
from pipeline.data.copying import estimate_nbytes as estimate_nbytes
from pipeline.data.copying import is_optional_instance as is_optional_instance
from pipeline.data.copying import is_tensor as is_tensor
from pipeline.data.delivery_tracker import PartTracker as PartTracker
from pipeline.data.delivery_tracker import SourceLog as SourceLog
from pipeline.data.delivery_tracker import make_offset_state_fn as make_offset_state_fn
from pipeline.data.drop_log import DropLog as DropLog
from pipeline.data.drop_log import decode_flags as decode_flags
from pipeline.data.keys import POSITION as POSITION
from pipeline.data.keys import SALT as SALT
from pipeline.data.keys import BoolArray as BoolArray
from pipeline.data.keys import HashArray as HashArray
from pipeline.data.keys import IntArray as IntArray
from pipeline.data.keys import Keys as Keys
from pipeline.data.keys import draw_uniform as draw_uniform
from pipeline.data.keys import hash_keys as hash_keys
from pipeline.data.keys import hash_values as hash_values
from pipeline.data.keys import make_key_range as make_key_range
from pipeline.data.keys import salt_keys as salt_keys
from pipeline.data.keys import splitmix64 as splitmix64
from pipeline.data.keys import with_positions as with_positions
from pipeline.data.large_copy import MIN_NON_TEMPORAL_COPY_BYTES as MIN_NON_TEMPORAL_COPY_BYTES
from pipeline.data.large_copy import copy_large_array as copy_large_array
from pipeline.data.permutation import INFINITE_LENGTH as INFINITE_LENGTH
from pipeline.data.permutation import KeyOrder as KeyOrder
from pipeline.data.permutation import Length as Length
from pipeline.data.permutation import keep_infinite_length as keep_infinite_length
from pipeline.data.permutation import make_permutation as make_permutation
from pipeline.data.placeholder import ELIDED_SAMPLE as ELIDED_SAMPLE
from pipeline.data.placeholder import Placeholder as Placeholder
from pipeline.data.placeholder import find_failed_samples as find_failed_samples
from pipeline.data.placeholder import find_placeholders as find_placeholders
from pipeline.data.placeholder import has_placeholders as has_placeholders
from pipeline.data.placeholder import is_elided as is_elided
from pipeline.data.placeholder import remove_rows as remove_rows
from pipeline.data.schema import Field as Field
from pipeline.data.schema import Schema as Schema
from pipeline.data.schema import cast_exactly as cast_exactly
from pipeline.data.skip_journal import SkipJournal as SkipJournal
from pipeline.data.skip_journal import SkipRecord as SkipRecord
from pipeline.data.skip_journal import make_frontier_entry as make_frontier_entry
from pipeline.data.slab_pool import MIN_SLAB_ARRAY_BYTES as MIN_SLAB_ARRAY_BYTES
from pipeline.data.slab_pool import Allocator as Allocator
from pipeline.data.slab_pool import Arena as Arena
from pipeline.data.slab_pool import ByteArray as ByteArray
from pipeline.data.slab_pool import SlabPool as SlabPool
from pipeline.data.slab_pool import create_shared_file as create_shared_file
from pipeline.data.slab_pool import map_file as map_file
from pipeline.data.source_rows import SourceRows as SourceRows
from pipeline.data.source_rows import get_read_only_samples as get_read_only_samples
from pipeline.data.source_rows import protect_samples as protect_samples
from pipeline.data.state import State as State
from pipeline.data.state import StateFn as StateFn
from pipeline.data.state import offset_state_fn as offset_state_fn
from pipeline.data.state import remap_state_fn as remap_state_fn
from pipeline.data.state import with_counter as with_counter
from pipeline.data.state import with_entries as with_entries
from pipeline.ops.base import NonDecreasingInt as NonDecreasingInt
from pipeline.ops.base import Op as Op
from pipeline.ops.base import Signature as Signature
from pipeline.ops.base import SkipTrait as SkipTrait
from pipeline.ops.base import Trait as Trait
from pipeline.ops.buffering import Buffer as Buffer
from pipeline.ops.buffering import BufferingOp as BufferingOp
from pipeline.ops.buffering import BufferOutput as BufferOutput
from pipeline.ops.buffering import ColumnOutput as ColumnOutput
from pipeline.ops.changes import ChangePoint as ChangePoint
from pipeline.ops.changes import SavedStage as SavedStage
from pipeline.ops.changes import UnsupportedChangeError as UnsupportedChangeError
from pipeline.ops.changes import compare_pass as compare_pass
from pipeline.ops.context import Demand as Demand
from pipeline.ops.context import OpenStream as OpenStream
from pipeline.ops.context import PlanContext as PlanContext
from pipeline.ops.context import Ranks as Ranks
from pipeline.ops.context import ResourceProvider as ResourceProvider
from pipeline.ops.context import SampleContext as SampleContext
from pipeline.ops.context import StageContext as StageContext
from pipeline.ops.context import StreamRequest as StreamRequest
from pipeline.ops.indexing import NoRandomAccessError as NoRandomAccessError
from pipeline.ops.indexing import count_selectable_samples as count_selectable_samples
from pipeline.ops.indexing import make_indexed_ops as make_indexed_ops
from pipeline.ops.iterator_source import IteratorSourceOp as IteratorSourceOp
from pipeline.ops.iterator_source import IteratorTaskOp as IteratorTaskOp
from pipeline.ops.kernels import ChunkKernel as ChunkKernel
from pipeline.ops.kernels import Kernel as Kernel
from pipeline.ops.kernels import ListKernel as ListKernel
from pipeline.ops.kernels import ResultOwnership as ResultOwnership
from pipeline.ops.kernels import RowFunction as RowFunction
from pipeline.ops.kernels import RowKernel as RowKernel
from pipeline.ops.kernels import SelectionKernel as SelectionKernel
from pipeline.ops.kinds import BatchOp as BatchOp
from pipeline.ops.kinds import ConsumerOp as ConsumerOp
from pipeline.ops.kinds import FilterOp as FilterOp
from pipeline.ops.kinds import GetOrder as GetOrder
from pipeline.ops.kinds import GroupingOp as GroupingOp
from pipeline.ops.kinds import IndexedSourceOp as IndexedSourceOp
from pipeline.ops.kinds import OrderOp as OrderOp
from pipeline.ops.kinds import PrefetchOp as PrefetchOp
from pipeline.ops.kinds import RowError as RowError
from pipeline.ops.kinds import SampleOp as SampleOp
from pipeline.ops.kinds import SampleStacker as SampleStacker
from pipeline.ops.kinds import SourceOp as SourceOp
from pipeline.ops.kinds import StreamOp as StreamOp
from pipeline.ops.kinds import StreamSourceOp as StreamSourceOp
from pipeline.ops.kinds import infer_stream_properties as infer_stream_properties
from pipeline.ops.options import BaseOptionKeywords as BaseOptionKeywords
from pipeline.ops.options import OptionKeywords as OptionKeywords
from pipeline.ops.options import Options as Options
from pipeline.ops.options import format_option_help as format_option_help
from pipeline.ops.properties import Nondeterminism as Nondeterminism
from pipeline.ops.properties import StreamProperties as StreamProperties
from pipeline.ops.properties import find_first_name as find_first_name
from pipeline.ops.sharding import ShardingSource as ShardingSource
from pipeline.ops.sharding import ShardOp as ShardOp
from pipeline.ops.sharding import get_restart_key as get_restart_key
from pipeline.ops.source_hints import SourceHints as SourceHints
from pipeline.util.change_detection import compute_checksum as compute_checksum
from pipeline.util.environment_versions import VARIABLE_KEY_PREFIX as VARIABLE_KEY_PREFIX
from pipeline.util.errors import CheckpointMismatch as CheckpointMismatch
from pipeline.util.errors import PipelineError as PipelineError
from pipeline.util.errors import QueueClosed as QueueClosed
from pipeline.util.errors import StageError as StageError
from pipeline.util.errors import WorkerCrashed as WorkerCrashed
from pipeline.util.errors import format_exception as format_exception
from pipeline.util.errors import logger as logger
from pipeline.util.file_log import IMPORT_TIME_NS as IMPORT_TIME_NS
from pipeline.util.file_log import MISSING_VERSION as MISSING_VERSION
from pipeline.util.file_log import OUTPUT_VERSION as OUTPUT_VERSION
from pipeline.util.file_log import UNKNOWN_VERSION as UNKNOWN_VERSION
from pipeline.util.file_log import FileLog as FileLog
from pipeline.util.file_log import read_path_version as read_path_version
from pipeline.util.identity import get_stable_name as get_stable_name
from pipeline.util.identity import stable_name as stable_name
from pipeline.util.launchers import is_slurm_allocation_shell as is_slurm_allocation_shell
from pipeline.util.notifier import Notifier as Notifier
from pipeline.util.notifier import get_asyncio_loop as get_asyncio_loop
from pipeline.util.notifier import yield_to_loop as yield_to_loop
from pipeline.util.optional_imports import import_optional as import_optional
from pipeline.util.optional_imports import require_optional as require_optional
from pipeline.util.retry import MAX_RETRY_DELAY_SECONDS as MAX_RETRY_DELAY_SECONDS
from pipeline.util.retry import RetryPolicy as RetryPolicy
from pipeline.util.system_resources import get_available_memory as get_available_memory
from pipeline.util.thread_pool import DaemonThreadPool as DaemonThreadPool
from pipeline.util.tree import ContainerKind as ContainerKind
from pipeline.util.tree import FieldName as FieldName
from pipeline.util.tree import FieldPath as FieldPath
from pipeline.util.tree import count_rows as count_rows
from pipeline.util.tree import format_path as format_path
from pipeline.util.tree import get_children as get_children
from pipeline.util.tree import get_container_kind as get_container_kind
from pipeline.util.tree import get_field as get_field
from pipeline.util.tree import get_field_names as get_field_names
from pipeline.util.tree import get_instance_attributes as get_instance_attributes
from pipeline.util.tree import is_rebuildable as is_rebuildable
from pipeline.util.tree import iter_leaves as iter_leaves
from pipeline.util.tree import map_leaves as map_leaves
from pipeline.util.tree import map_leaves_with_path as map_leaves_with_path
from pipeline.util.tree import rebuild_mapping as rebuild_mapping
from pipeline.util.tree import rebuild_rows as rebuild_rows
from pipeline.util.tree import rebuild_structure as rebuild_structure
from pipeline.util.tree import replace_field as replace_field
from pipeline.util.tree import split_batch as split_batch
from pipeline.util.validation import get_callable_name as get_callable_name
from pipeline.util.validation import is_async as is_async
from pipeline.util.validation import validate_bool as validate_bool
from pipeline.util.validation import validate_callable as validate_callable
from pipeline.util.validation import validate_choice as validate_choice
from pipeline.util.validation import validate_int as validate_int
from pipeline.util.validation import validate_keywords as validate_keywords
from pipeline.util.validation import validate_positive as validate_positive

if TYPE_CHECKING:
    from pipeline.runtime.channel import Channel as Channel
    from pipeline.runtime.channel import forward_stream as forward_stream
    from pipeline.runtime.channel import open_channel as open_channel
    from pipeline.runtime.fan_out import FanOut as FanOut
    from pipeline.runtime.fan_out import route_samples as route_samples
    from pipeline.runtime.grouping import group_chunks as group_chunks
    from pipeline.runtime.merge import MergeInput as MergeInput
    from pipeline.runtime.merge import count_available_choices as count_available_choices
    from pipeline.runtime.merge import interleave_chunks as interleave_chunks
    from pipeline.runtime.merge import open_merge_inputs as open_merge_inputs
    from pipeline.runtime.merge_elision import MergeElider as MergeElider
    from pipeline.util.code_owners import OWN_PACKAGES as OWN_PACKAGES
    from pipeline.util.code_owners import is_runtime_package as is_runtime_package
    from pipeline.util.event_loop_thread import EventLoopThread as EventLoopThread
    from pipeline.workers import protocol as protocol
    from pipeline.workers import serialization as serialization
    from pipeline.workers.captured_rngs import find_captured_rngs as find_captured_rngs
    from pipeline.workers.fork_server import ForkServer as ForkServer
    from pipeline.workers.fork_server import freeze_heap as freeze_heap
    from pipeline.workers.fork_server import initialize_process as initialize_process
    from pipeline.workers.handles import WorkerHandle as WorkerHandle
    from pipeline.workers.launch import EXIT_TIMEOUT_SECONDS as EXIT_TIMEOUT_SECONDS
    from pipeline.workers.launch import ForkedProcess as ForkedProcess
    from pipeline.workers.launch import ForkServerProcess as ForkServerProcess
    from pipeline.workers.launch import flush_std_streams as flush_std_streams
    from pipeline.workers.launch import spawn_interpreter as spawn_interpreter
    from pipeline.workers.mapped_files import get_mapped_file as get_mapped_file
    from pipeline.workers.rng_states import restore_states as restore_states
    from pipeline.workers.rng_states import save_states as save_states
    from pipeline.workers.seeding import RngState as RngState
    from pipeline.workers.seeding import capture_rng_state as capture_rng_state
    from pipeline.workers.seeding import isolate_rng_state as isolate_rng_state
    from pipeline.workers.seeding import preserve_rng_state as preserve_rng_state
    from pipeline.workers.seeding import restore_rng_state as restore_rng_state
    from pipeline.workers.seeding import seed_private_rngs as seed_private_rngs
    from pipeline.workers.seeding import watch_draws as watch_draws
    from pipeline.workers.slab_transport import PersistentSlabs as PersistentSlabs
    from pipeline.workers.slab_transport import SlabMappingError as SlabMappingError
    from pipeline.workers.slab_transport import Span as Span
    from pipeline.workers.slab_transport import get_metadata as get_metadata
    from pipeline.workers.slab_transport import pack_result as pack_result
    from pipeline.workers.slab_transport import send_result as send_result
    from pipeline.workers.snapshot.log_forwarding import emit_log_records as emit_log_records
    from pipeline.workers.snapshot.log_forwarding import pop_log_records as pop_log_records
    from pipeline.workers.snapshot.pickler import SnapshotPickler as SnapshotPickler
    from pipeline.workers.snapshot.reader import SnapshotReader as SnapshotReader
    from pipeline.workers.snapshot.unpicklable import describe_unpicklable as describe_unpicklable
    from pipeline.workers.snapshot.user_code import INSTALLED_PATHS as INSTALLED_PATHS
    from pipeline.workers.snapshot.user_code import get_package_name as get_package_name
    from pipeline.workers.snapshot.user_code import iter_used_globals as iter_used_globals
    from pipeline.workers.snapshot.writer import SnapshotWriter as SnapshotWriter
    from pipeline.workers.worker_group import MAX_CRASH_COUNT as MAX_CRASH_COUNT
    from pipeline.workers.worker_group import Assignment as Assignment
    from pipeline.workers.worker_group import WorkerGroup as WorkerGroup
    from pipeline.workers.worker_group import format_exit_status as format_exit_status
else:
    # Imported on first use, to keep `import stages` and the start of a fork server fast.
    _LAZY_NAMES_BY_MODULE = {
        "runtime.channel": ["Channel", "forward_stream", "open_channel"],
        "runtime.fan_out": ["FanOut", "route_samples"],
        "runtime.merge_elision": ["MergeElider"],
        "runtime.grouping": ["group_chunks"],
        "runtime.merge": ["MergeInput", "count_available_choices", "interleave_chunks", "open_merge_inputs"],
        "util.code_owners": ["OWN_PACKAGES", "is_runtime_package"],
        "util.event_loop_thread": ["EventLoopThread"],
        "workers.captured_rngs": ["find_captured_rngs"],
        "workers.fork_server": ["ForkServer", "freeze_heap", "initialize_process"],
        "workers.handles": ["WorkerHandle"],
        "workers.launch": [
            "EXIT_TIMEOUT_SECONDS",
            "ForkServerProcess",
            "ForkedProcess",
            "flush_std_streams",
            "spawn_interpreter",
        ],
        "workers.mapped_files": ["get_mapped_file"],
        "workers.rng_states": ["restore_states", "save_states"],
        "workers.seeding": [
            "RngState",
            "capture_rng_state",
            "isolate_rng_state",
            "preserve_rng_state",
            "restore_rng_state",
            "seed_private_rngs",
            "watch_draws",
        ],
        "workers.slab_transport": [
            "PersistentSlabs",
            "SlabMappingError",
            "Span",
            "get_metadata",
            "pack_result",
            "send_result",
        ],
        "workers.snapshot.log_forwarding": ["emit_log_records", "pop_log_records"],
        "workers.snapshot.pickler": ["SnapshotPickler"],
        "workers.snapshot.reader": ["SnapshotReader"],
        "workers.snapshot.unpicklable": ["describe_unpicklable"],
        "workers.snapshot.user_code": ["INSTALLED_PATHS", "get_package_name", "iter_used_globals"],
        "workers.snapshot.writer": ["SnapshotWriter"],
        "workers.worker_group": ["Assignment", "MAX_CRASH_COUNT", "WorkerGroup", "format_exit_status"],
    }

    def __getattr__(name):
        if name in ("protocol", "serialization"):
            return import_module(f"pipeline.workers.{name}")
        for module_name, names in _LAZY_NAMES_BY_MODULE.items():
            if name in names:
                value = getattr(import_module(f"pipeline.{module_name}"), name)
                globals()[name] = value
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
