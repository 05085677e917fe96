import os

import pytest

from tests.support.servers import run_s3_server


@pytest.fixture(scope="session")
def s3_options(tmp_path_factory):
    """Storage options for an S3 server on loopback. The host's AWS configuration is hidden from clients."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        with run_s3_server(tmp_path_factory.mktemp("s3")) as options:
            yield options
