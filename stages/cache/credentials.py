"""Keeping the credentials in the URLs that `files` and `image_folder` yield out of disk caches."""

from pipeline.extension import PlanContext
from stages.cache.codec import HEADER_BYTES, Codec, EncodedSample
from stages.sources.files import FilesOp
from stages.storage.remote.urls import has_url_with_credentials


def has_upstream_credentials(context: PlanContext) -> bool:
    """Return whether an earlier stage yields URLs that have credentials."""
    upstream_ops = [op for op, _ in context.list_upstream_stages()]
    return any(isinstance(op, FilesOp) and op.listing.has_credentials() for op in upstream_ops)


def encode_without_credentials(codec: Codec, sample: object) -> EncodedSample:
    """Encode `sample`. Raise ValueError if one of its strings has a URL with credentials."""
    buffers = codec.encode_sample(sample)
    descriptor = bytes(buffers[0])[HEADER_BYTES:]
    if has_url_with_credentials(descriptor.decode("utf-8", "surrogatepass")):
        raise ValueError(
            "a disk cache would store the password or the token in this sample's URL: put cache after "
            "decode_image, remove the URL from the sample, or pass the credentials in storage_options="
        )
    return buffers
