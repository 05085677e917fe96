import multiprocessing
import os

import numpy as np

from benchmarks.peers import CORE_COUNT
from benchmarks.shards import (
    SHARD_COUNT,
    convert_lists_to_arrays,
    list_shard_names,
    make_record_check,
    replicate_first_shard,
)
from benchmarks.targets import expect_speedup
from benchmarks.workload import Workload

TF_DATA_CANDIDATES = [
    {"readers": readers, "parsers": parsers}
    for readers, parsers in [(None, None), (None, -1), (CORE_COUNT, -1)]
]


def import_tensorflow():
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    # TensorFlow 2.22 sets an attribute on this function as it loads, and numpy 2.6 has made it a built-in.
    original_issubdtype = np.issubdtype
    np.issubdtype = lambda first, second: original_issubdtype(first, second)
    import tensorflow

    return tensorflow


def write_shard(count, data_bytes, feature_length):
    tf = import_tensorflow()
    rng = np.random.default_rng(0)
    with tf.io.TFRecordWriter(list_shard_names(1)[0]) as writer:
        for _ in range(count):
            example = tf.train.Example()
            features = example.features.feature
            features["data"].bytes_list.value.append(rng.bytes(int(data_bytes * rng.uniform(0.8, 1.2))))
            features["label"].int64_list.value.append(rng.integers(1000))
            features["tokens"].int64_list.value.extend(rng.integers(50_000, size=feature_length).tolist())
            features["weights"].float_list.value.extend(rng.random(feature_length).tolist())
            writer.write(example.SerializeToString())


def make_tfrecord_workload(
    samples_per_shard, data_bytes, batch_size, peer_shard_count, speedup=2, feature_length=64
):
    def prepare_inputs():
        # Write in a subprocess, so that TensorFlow starts no threads in this process.
        writer = multiprocessing.get_context("spawn").Process(
            target=write_shard, args=(samples_per_shard, data_bytes, feature_length)
        )
        writer.start()
        writer.join()
        replicate_first_shard()

    workload = Workload(
        f"1 GiB of TFRecord files, in which an example is a label, {feature_length} integers, "
        f"{feature_length} floats and about {data_bytes:,} bytes, in batches of {batch_size}.",
        sample_count=SHARD_COUNT * samples_per_shard,
        prepare_inputs=prepare_inputs,
        checks=[make_record_check(2 * samples_per_shard)],
        targets=[expect_speedup(speedup)],
    )

    @workload.register_headrace
    def build_pipeline(sample_count):
        import stages as st

        return (
            st.tfrecord(list_shard_names(sample_count // samples_per_shard))
            | st.batch(batch_size)
            | st.map(convert_lists_to_arrays)
        )

    @workload.register_contender(
        "tf.data", candidates=TF_DATA_CANDIDATES, sample_count=peer_shard_count * samples_per_shard
    )
    def build_tf_data(sample_count, readers, parsers):
        tf = import_tensorflow()
        fixed_feature = tf.io.FixedLenFeature
        features = {
            "data": fixed_feature([], tf.string),
            "label": fixed_feature([1], tf.int64),
            "tokens": fixed_feature([feature_length], tf.int64),
            "weights": fixed_feature([feature_length], tf.float32),
        }
        paths = list_shard_names(sample_count // samples_per_shard)
        records = tf.data.TFRecordDataset(paths, num_parallel_reads=readers).batch(batch_size)
        dataset = records.map(
            lambda serialized: tf.io.parse_example(serialized, features), num_parallel_calls=parsers
        )
        dataset = dataset.prefetch(tf.data.AUTOTUNE)

        def iterate_epoch():
            yield from map(convert_lists_to_arrays, dataset.as_numpy_iterator())

        return iterate_epoch

    return workload


workload = make_tfrecord_workload(
    samples_per_shard=8192, data_bytes=1536, batch_size=256, peer_shard_count=8, speedup=1.5
)
