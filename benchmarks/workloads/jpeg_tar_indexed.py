import io
from dataclasses import replace

import numpy as np

from benchmarks.peers import TORCH_CANDIDATES, make_torch_epoch
from benchmarks.targets import expect_speedup
from benchmarks.workload import Workload
from benchmarks.workloads import jpeg, jpeg_tar

WEBDATASET = "webdataset + torch"

workload = Workload(
    "The images of `jpeg` from indexed tar shards with a full shuffle, against the same from a directory. "
    "webdataset has a shuffle buffer of 1,000.",
    sample_count=jpeg_tar.SAMPLE_COUNT,
    prepare_inputs=jpeg_tar.prepare_inputs,
    checks=[replace(jpeg.SAME_LABELS, sample_count=jpeg_tar.SAMPLE_COUNT)],
    targets=[expect_speedup(0.95, jpeg_tar.DIRECTORY_BASELINE), expect_speedup(2, WEBDATASET)],
)
workload.register_contender(jpeg_tar.DIRECTORY_BASELINE, "reference")(jpeg_tar.build_directory_baseline)


@workload.register_headrace
def build_pipeline(sample_count):
    import stages as st

    return (
        st.tar(jpeg_tar.list_shards(sample_count), index_directory="indexes")
        | st.shuffle()
        | st.map(jpeg_tar.extract_image_and_label, executor="process")
        | st.decode_image(size=224, **jpeg.get_crop_options(train=True))
        | st.batch(jpeg.BATCH_SIZE)
    )


@workload.register_contender(WEBDATASET, candidates=TORCH_CANDIDATES)
def build_webdataset(sample_count, workers):
    import webdataset
    from torchvision.transforms import v2

    transform = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), np.array])

    def decode_sample(sample):
        return transform(jpeg.load_pillow_image(io.BytesIO(sample["jpg"]))), int(sample["cls"])

    paths = jpeg_tar.list_shards(sample_count)
    dataset = webdataset.WebDataset(paths, shardshuffle=len(paths), empty_check=False)
    buffer_size = 1000 // max(workers, 1)  # each worker has its own buffer
    dataset = dataset.shuffle(buffer_size).map(decode_sample)
    return make_torch_epoch(dataset, workers, batch_size=jpeg.BATCH_SIZE)
