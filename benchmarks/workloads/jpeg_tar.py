from dataclasses import replace
from itertools import batched
from pathlib import Path

from benchmarks.outputs import SAME_BATCHES
from benchmarks.targets import expect_speedup
from benchmarks.workload import Workload
from benchmarks.workloads import jpeg
from benchmarks.workloads.tar import write_shard

SAMPLE_COUNT = 2048
SAMPLES_PER_SHARD = 256
DIRECTORY_BASELINE = "Headrace, from a directory"


def prepare_inputs():
    jpeg.prepare_inputs()
    # Replace the symlinks with copies. Otherwise the directory baseline reads a few files from the CPU cache.
    links = sorted(Path(jpeg.link_photos(SAMPLE_COUNT)).glob("*/*"))
    classes = sorted({link.parent.name for link in links})
    for shard_index, shard_links in enumerate(batched(links, SAMPLES_PER_SHARD, strict=True)):
        members = []
        for link in shard_links:
            data = link.read_bytes()
            link.unlink()
            link.write_bytes(data)
            members += [(f"{link.stem}.cls", b"%d" % classes.index(link.parent.name)), (link.name, data)]
        write_shard(f"{shard_index}.tar", members)


workload = Workload(
    "The images of `jpeg` from tar shards with a shuffle buffer of 1,000, against the same from a directory.",
    sample_count=SAMPLE_COUNT,
    prepare_inputs=prepare_inputs,
    checks=[replace(SAME_BATCHES, arguments={"train": False})],
    targets=[expect_speedup(0.95, DIRECTORY_BASELINE)],
)


def list_shards(sample_count):
    return [f"{shard_index}.tar" for shard_index in range(sample_count // SAMPLES_PER_SHARD)]


def extract_image_and_label(sample):
    return {"image": sample["jpg"], "label": int(sample["cls"])}


@workload.register_headrace
def build_pipeline(sample_count, train=True):
    import stages as st

    photos = st.tar(list_shards(sample_count))
    if train:
        photos |= st.shuffle(1000)
    crop_options = jpeg.get_crop_options(train)
    return (
        photos
        | st.map(extract_image_and_label, executor="process")
        | st.decode_image(size=224, **crop_options)
        | st.batch(jpeg.BATCH_SIZE)
    )


@workload.register_contender(DIRECTORY_BASELINE, "reference")
def build_directory_baseline(sample_count, train=True):
    from pipeline import Loader

    return Loader(jpeg.build_pipeline(sample_count, train)).__iter__
