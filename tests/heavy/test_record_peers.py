"""Compares `tar` and `tfrecord` with webdataset and TensorFlow, which run in subprocesses."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import stages as st
from tests.support.execution import run_epoch

REPOSITORY_ROOT = Path(__file__).parents[2]
REAL_SHARD_DIRECTORY = REPOSITORY_ROOT.parent / "shared/data/webdataset"

WEBDATASET_SCRIPT = """
import json, random, sys, webdataset
rng = random.Random(0)
paths = ["a.tar", "b.tar.gz"]
for path in paths:
    with webdataset.TarWriter(path) as writer:
        for key in ["a", "v1.0/b", "./c", "猫/é", "long/" * 40 + "d", "__meta__/e", *map(str, range(50))]:
            payload = rng.randbytes(rng.choice([0, 512, 50_000]))
            writer.write({"__key__": key, "cls": 3, "seg.BIN": payload, "json": {"key": key}})
paths += sys.argv[1:]
samples = webdataset.WebDataset(paths, shardshuffle=False)
is_data_field = lambda name: name not in ("__url__", "__local_path__")
rows = [{name: ascii(value) for name, value in sample.items() if is_data_field(name)} for sample in samples]
print(json.dumps([paths, rows]))
"""

TENSORFLOW_SCRIPT = """
import json, numpy as np
from benchmarks.workloads.tfrecord import import_tensorflow
tf = import_tensorflow()
rng = np.random.default_rng(0)
rows = []
dtypes = {"ints": tf.int64, "floats": tf.float32, "tags": tf.string}
spec = {name: tf.io.VarLenFeature(dtype) for name, dtype in dtypes.items()}
spec |= {"image/encoded": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([1], tf.int64)}
for path, compression, size in [("0.tfrecord", "", 50), ("1.tfrecord", "GZIP", 50), ("2.tfrecord", "", 99_000)]:
    with tf.io.TFRecordWriter(path, compression) as writer:
        for label in range(40):
            example = tf.train.Example()
            features = example.features.feature
            features["ints"].int64_list.value.extend(rng.integers(-2**63, 2**63, rng.integers(4)).tolist())
            features["floats"].float_list.value.extend(rng.normal(size=rng.integers(1, 4)).tolist())
            features["tags"].bytes_list.value.extend([b"tag"] * rng.integers(3))
            features["image/encoded"].bytes_list.value.append(rng.bytes(rng.integers(size)))
            features["label"].int64_list.value.append(label)
            writer.write(example.SerializeToString())
    for record in tf.data.TFRecordDataset(path, compression):
        row = tf.io.parse_single_example(record, spec)
        row = {name: (row[name].values if name in dtypes else row[name]).numpy() for name in row}
        rows.append({name: ascii(x if type(x) is bytes else x.tolist()) for name, x in row.items()})
print(json.dumps(rows))
"""


def run_json_script(script, working_directory, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    env = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)}
    process = subprocess.run(command, cwd=working_directory, env=env, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def format_samples(samples):
    return [
        {name: ascii(x.tolist() if isinstance(x, np.ndarray) else x) for name, x in sample.items()}
        for sample in samples
    ]


def test_tar_samples_match_webdataset(tmp_path):
    paths, rows = run_json_script(WEBDATASET_SCRIPT, tmp_path, *REAL_SHARD_DIRECTORY.glob("*"))
    assert len(rows) >= 110
    assert format_samples(run_epoch(st.tar([tmp_path / path for path in paths]))) == rows


def test_tfrecord_examples_match_tensorflow(tmp_path):
    rows = run_json_script(TENSORFLOW_SCRIPT, tmp_path)
    assert len(rows) == 120
    assert format_samples(run_epoch(st.tfrecord(tmp_path / "*.tfrecord", lists=["tags"]))) == rows
