"""Small datasets and functions to build pipelines from."""

import ctypes
import os
import resource
import signal
import threading

import numpy as np

LARGE_ROW_LENGTH = 9000  # an int64 row of this length is large enough to be transferred in a slab


class Dataset:
    """An indexed dataset of `count` samples, where `make(index)` creates each sample."""

    def __init__(self, count, make):
        self.count = count
        self.make = make

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if not 0 <= index < self.count:
            raise IndexError(index)
        return self.make(index)


class CallRecorder:
    """An identity function that appends its argument to `seen`. Calls in other processes are not recorded."""

    def __init__(self):
        self.seen = []

    def __call__(self, sample):
        self.seen.append(sample)
        return sample


def identity(sample):
    return sample


def get_first_value(sample):
    """Return the first element of a scalar, a row or a batch as an int."""
    return int(np.ravel(sample)[0])


def make_large_row(sample):
    return np.full(LARGE_ROW_LENGTH, get_first_value(sample))


def draw_random_int(sample, rng):
    return sample, int(rng.integers(2**62))


def get_pid_and_thread_id(_=None):
    return os.getpid(), threading.get_ident()


def inject_fault(faulty_samples, fault):
    """Return an identity function that first calls `fault()` for the samples in `faulty_samples`."""

    def faulty(sample):
        if sample in faulty_samples:
            fault()
        return sample

    return faulty


def raise_value_error():
    raise ValueError("not this one")


def raise_sigsegv():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.kill(os.getpid(), signal.SIGSEGV)


def hang_holding_gil():
    """Sleep without releasing the GIL."""
    ctypes.PyDLL(None).sleep(100)


def encode_idx(array):
    """Encode `array` in the IDX format of the MNIST files."""
    code = {"uint8": 8, "int8": 9, "int16": 11, "int32": 12, "float32": 13, "float64": 14}[array.dtype.name]
    header = bytes([0, 0, code, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()
