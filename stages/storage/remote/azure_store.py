"""Single requests to Azure Blob Storage, through adlfs."""

from stages.storage.remote.store import Store


class AzureStore(Store):
    async def connect(self) -> None:
        # At exit, adlfs runs a finalizer on the instance's own loop, which an asynchronous instance lacks.
        self.filesystem = self._create_filesystem(asynchronous=False)

    async def close(self) -> None:
        if self.filesystem is None:
            return
        from adlfs.utils import close_credential, close_service_client

        await close_service_client(self.filesystem)
        # A credential from `storage_options` is used again in the next epoch.
        if self.filesystem.credential is not self._create_filesystem.keywords.get("credential"):
            await close_credential(self.filesystem)

    async def _read_bytes(self, url: str, start: int, stop: int) -> bytes:
        # `cat_file` would try to decompress each range of a blob that has a Content-Encoding.
        container, blob, version_id = self.filesystem.split_path(url)
        blob_client = self.filesystem.service_client.get_blob_client(container, blob)
        try:
            download = await blob_client.download_blob(
                start, stop - start, version_id=version_id, decompress=False
            )
        except Exception:
            await self._read_cached_version(url)  # raises FileNotFoundError if the blob was deleted
            raise
        body: bytes = await download.readall()
        return body
