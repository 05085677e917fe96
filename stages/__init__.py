"""Headrace's sources and stages. Compose them with `|`, and iterate the result with `pipeline.Loader`."""

from importlib import import_module
from typing import TYPE_CHECKING

from stages import name_conflict  # noqa: F401

# isort: split
# These two can't be lazy, because importing the submodule of the same name would shadow them.
from stages.cache import cache as cache
from stages.per_worker import per_worker as per_worker

if TYPE_CHECKING:
    from stages import jax as jax
    from stages import torch as torch
    from stages.audio.stage import decode_audio as decode_audio
    from stages.collation.collate import collate as collate
    from stages.formats.csv.source import csv as csv
    from stages.formats.jsonl import jsonl as jsonl
    from stages.formats.lines import lines as lines
    from stages.formats.parquet import parquet as parquet
    from stages.formats.tar.source import tar as tar
    from stages.formats.tfrecord.source import tfrecord as tfrecord
    from stages.formats.tokens.source import tokens as tokens
    from stages.image import decode_image as decode_image
    from stages.image import encode_image as encode_image
    from stages.image import normalize as normalize
    from stages.image.show import show as show
    from stages.sources.arrays import arrays as arrays
    from stages.sources.dataset import source as source
    from stages.sources.files import files as files
    from stages.sources.files import image_folder as image_folder
    from stages.sources.idx import idx as idx
    from stages.tables.arrow import arrow as arrow
    from stages.tables.fill_null import fill_null as fill_null
    from stages.tables.filter import filter as filter
    from stages.tables.table import table as table
    from stages.transforms.batch import batch as batch
    from stages.transforms.batch import unbatch as unbatch
    from stages.transforms.branch import branch as branch
    from stages.transforms.branch_rows import branch_rows as branch_rows
    from stages.transforms.branch_rows import merge_rows as merge_rows
    from stages.transforms.branch_rows import split_rows as split_rows
    from stages.transforms.bucket import bucket as bucket
    from stages.transforms.combine import chain as chain
    from stages.transforms.combine import zip as zip
    from stages.transforms.cu_seqlens import get_cu_seqlens as get_cu_seqlens
    from stages.transforms.flat_map import flat_map as flat_map
    from stages.transforms.group_by import group_by as group_by
    from stages.transforms.interleave import interleave as interleave
    from stages.transforms.map import map as map
    from stages.transforms.map import random_map as random_map
    from stages.transforms.map_batches import map_batches as map_batches
    from stages.transforms.mix import mix as mix
    from stages.transforms.pack import pack as pack
    from stages.transforms.prefetch import prefetch as prefetch
    from stages.transforms.reorder import reorder as reorder
    from stages.transforms.repeat import repeat as repeat
    from stages.transforms.sampling import sample as sample
    from stages.transforms.sampling import select as select
    from stages.transforms.schema import schema as schema
    from stages.transforms.shard import shard as shard
    from stages.transforms.shuffle import shuffle as shuffle
    from stages.transforms.slicing import skip as skip
    from stages.transforms.slicing import take as take
    from stages.transforms.split import split as split
    from stages.video import decode_video as decode_video
else:
    # A module is imported on first use, so that a program and its workers load only the stages that they need.
    _MODULE_BY_NAME = {
        "arrays": "sources.arrays",
        "arrow": "tables.arrow",
        "batch": "transforms.batch",
        "branch": "transforms.branch",
        "branch_rows": "transforms.branch_rows",
        "bucket": "transforms.bucket",
        "chain": "transforms.combine",
        "collate": "collation.collate",
        "csv": "formats.csv.source",
        "decode_audio": "audio.stage",
        "decode_image": "image",
        "encode_image": "image",
        "decode_video": "video",
        "files": "sources.files",
        "fill_null": "tables.fill_null",
        "filter": "tables.filter",
        "flat_map": "transforms.flat_map",
        "get_cu_seqlens": "transforms.cu_seqlens",
        "group_by": "transforms.group_by",
        "idx": "sources.idx",
        "image_folder": "sources.files",
        "interleave": "transforms.interleave",
        "jsonl": "formats.jsonl",
        "lines": "formats.lines",
        "map": "transforms.map",
        "map_batches": "transforms.map_batches",
        "merge_rows": "transforms.branch_rows",
        "mix": "transforms.mix",
        "normalize": "image",
        "pack": "transforms.pack",
        "parquet": "formats.parquet",
        "prefetch": "transforms.prefetch",
        "random_map": "transforms.map",
        "reorder": "transforms.reorder",
        "repeat": "transforms.repeat",
        "sample": "transforms.sampling",
        "schema": "transforms.schema",
        "select": "transforms.sampling",
        "shard": "transforms.shard",
        "show": "image.show",
        "shuffle": "transforms.shuffle",
        "skip": "transforms.slicing",
        "source": "sources.dataset",
        "split": "transforms.split",
        "split_rows": "transforms.branch_rows",
        "table": "tables.table",
        "take": "transforms.slicing",
        "tar": "formats.tar.source",
        "tfrecord": "formats.tfrecord.source",
        "tokens": "formats.tokens.source",
        "unbatch": "transforms.batch",
        "zip": "transforms.combine",
    }
    __all__ = sorted(["cache", "per_worker", *_MODULE_BY_NAME])

    def __getattr__(name):
        if name in ("jax", "torch"):
            return import_module(f"stages.{name}")
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'stages' has no attribute {name!r}")
        value = getattr(import_module(f"stages.{_MODULE_BY_NAME[name]}"), name)
        globals()[name] = value
        return value

    def __dir__():
        return sorted({*globals(), *__all__})
