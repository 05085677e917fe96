import io
import random
import tarfile
from itertools import batched

from benchmarks.shards import (
    SHARD_BYTES,
    SHARD_COUNT,
    convert_lists_to_arrays,
    list_shard_names,
    make_record_check,
    replicate_first_shard,
)
from benchmarks.targets import expect_speedup
from benchmarks.workload import Workload

BATCH_SIZE = 64


def write_shard(path, members):
    with tarfile.open(path, "w") as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))


def make_tar_workload(samples_per_shard, peer_shard_count):
    sample_bytes = SHARD_BYTES // samples_per_shard - 3 * 512

    def generate_members():
        rng = random.Random(0)
        for index in range(samples_per_shard):
            yield f"{index:06}.bin", rng.randbytes(sample_bytes - rng.randrange(512))
            yield f"{index:06}.cls", b"%d" % rng.randrange(1000)

    def prepare_inputs():
        write_shard(list_shard_names(1)[0], generate_members())
        replicate_first_shard()

    workload = Workload(
        f"1 GiB of tar shards, in which a sample is a label and about {sample_bytes:,} bytes, "
        f"in batches of {BATCH_SIZE}.",
        sample_count=SHARD_COUNT * samples_per_shard,
        prepare_inputs=prepare_inputs,
        checks=[make_record_check(2 * samples_per_shard)],
        targets=[expect_speedup(2)],
    )

    @workload.register_headrace
    def build_pipeline(sample_count):
        import stages as st

        return (
            st.tar(list_shard_names(sample_count // samples_per_shard))
            | st.batch(BATCH_SIZE)
            | st.map(convert_lists_to_arrays)
        )

    @workload.register_contender("webdataset", sample_count=peer_shard_count * samples_per_shard)
    def build_webdataset(sample_count):
        import webdataset

        paths = list_shard_names(sample_count // samples_per_shard)
        dataset = webdataset.WebDataset(paths, shardshuffle=False)

        def iterate_epoch():
            for rows in batched(dataset, BATCH_SIZE, strict=True):
                yield convert_lists_to_arrays(
                    {name: [row[name] for row in rows] for name in ("__key__", "bin", "cls")}
                )

        return iterate_epoch

    return workload


workload = make_tar_workload(samples_per_shard=4096, peer_shard_count=2)
