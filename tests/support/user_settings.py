"""A user's configuration module. A script changes `SAMPLE_OFFSET` after importing it."""

SAMPLE_OFFSET = 0


def add_offset(sample):
    return sample + SAMPLE_OFFSET
