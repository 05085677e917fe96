from benchmarks.workloads.tfrecord import make_tfrecord_workload

workload = make_tfrecord_workload(samples_per_shard=128, data_bytes=2**17, batch_size=64, peer_shard_count=64)
