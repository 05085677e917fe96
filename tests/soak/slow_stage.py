"""The slow stage of every trial. Each new fork server imports this module, so its imports are minimal."""

import os
import struct
import time

CALL_RECORD = struct.Struct("i")  # one entry of the call log: the worker's pid


def log_call_and_sleep(call_log_path, sample):
    """Log this worker's pid, sleep so that a signal can arrive during the call, and return `sample`."""
    with open(call_log_path, "ab", buffering=0) as file:
        file.write(CALL_RECORD.pack(os.getpid()))
    time.sleep(0.001)
    return sample
