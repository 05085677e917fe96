from dataclasses import replace

from benchmarks.dropin import make_dropin_workload
from benchmarks.outputs import SAME_BATCHES
from benchmarks.workloads import jpeg


def make_dataset(sample_count):
    dataset = jpeg.build_torch_pillow(sample_count, 0).__self__.dataset
    return dataset, {"batch_size": jpeg.BATCH_SIZE, "shuffle": True}


workload = make_dropin_workload(
    "The torch + Pillow dataset of `jpeg` in `stages.torch.DataLoader`. The random crops are the same too.",
    make_dataset,
    1,
    sample_count=1024,
    checks=[replace(SAME_BATCHES, sample_count=256)],
    prepare_inputs=jpeg.prepare_inputs,
)
