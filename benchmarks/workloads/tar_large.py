from benchmarks.workloads.tar import make_tar_workload

workload = make_tar_workload(samples_per_shard=128, peer_shard_count=64)
