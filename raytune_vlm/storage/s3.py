"""What pyarrow cannot ask of S3, through boto3: one page of a listing, a read in one request, an upload that aborts."""

import functools
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from raytune_vlm.storage.uris import address, open_store

Stamp = list[int | None]
THREADS = 16
_PAGE_KEYS, _MOST_PARTS, _PARTS_AT_ONCE = 1000, 10_000, 4
_UNDERSTOOD = {"endpoint_override", "scheme", "region", "allow_bucket_creation", "allow_bucket_deletion"}


@dataclass(frozen=True)
class Page:
    """All the objects whose keys begin with `prefix`, from `first` to `last`, or to the end if that is None."""

    prefix: str
    first: str
    last: str | None
    stamps: dict[str, Stamp]

    def covers(self, key: str) -> bool:
        return key.startswith(self.prefix) and self.first <= key and (self.last is None or key <= self.last)


class Bucket:
    def __init__(self, client: Any, name: str) -> None:
        self._client, self._name = client, name

    @contextmanager
    def _about(self, key: str) -> Iterator[dict[str, str]]:
        """A request's arguments. Its failures become a disk's."""
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield {"Bucket": self._name, "Key": key}
        except ClientError as error:
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            kind = {403: PermissionError, 404: FileNotFoundError, 416: FileNotFoundError}.get(status, OSError)
            raise kind(f"s3://{self._name}/{key}: {error}") from None
        except BotoCoreError as error:
            raise OSError(f"s3://{self._name}/{key}: {error}") from None

    def read(self, key: str, **part: str) -> bytes:
        from botocore.exceptions import IncompleteReadError, ReadTimeoutError, ResponseStreamingError

        with self._about(key) as where:
            try:
                return self._client.get_object(**where, **part)["Body"].read()
            except (IncompleteReadError, ReadTimeoutError, ResponseStreamingError):  # boto3 does not retry a body
                return self._client.get_object(**where, **part)["Body"].read()

    def write(self, key: str, content: bytes) -> None:
        with self._about(key) as where:
            self._client.put_object(**where, Body=content)

    def upload(self, key: str, file: Any, size: int, block: int) -> None:
        """In parts of a block or more, a few at a time. boto3's own uploader can hang when it is interrupted."""
        block = max(block, -(-size // _MOST_PARTS))
        with self._about(key) as where, ThreadPoolExecutor(_PARTS_AT_ONCE) as pool:
            where["UploadId"] = self._client.create_multipart_upload(**where)["UploadId"]
            sent: list[Future[dict[str, Any]]] = []
            try:
                while content := file.read(block):
                    sent.append(pool.submit(self._client.upload_part, **where, PartNumber=len(sent) + 1, Body=content))
                    if len(sent) >= _PARTS_AT_ONCE:
                        sent[-_PARTS_AT_ONCE].result()
                parts = [{"PartNumber": at, "ETag": one.result()["ETag"]} for at, one in enumerate(sent, 1)]
                self._client.complete_multipart_upload(**where, MultipartUpload={"Parts": parts})
            except BaseException:
                pool.shutdown(cancel_futures=True)
                with suppress(Exception):  # the first failure is the one to tell
                    self._client.abort_multipart_upload(**where)
                raise

    def stamp(self, key: str) -> Stamp:
        try:
            with self._about(key) as where:
                found = self._client.head_object(**where)
        except FileNotFoundError:
            return [None, None]
        return _stamp(found["ContentLength"], found)

    def page(self, first: str, within: str) -> Page | None:
        """The page that starts at `first`, of the keys that begin as both do. None where the store will not list it."""
        before = first[:-1] + (chr(ord(first[-1]) - 1) + "~" if "!" < first[-1] <= "~" else "")
        prefix = os.path.commonprefix([before, within])
        try:
            with self._about(prefix):
                found = self._client.list_objects_v2(
                    Bucket=self._name, Prefix=prefix, StartAfter=before, MaxKeys=_PAGE_KEYS
                )
        except OSError:
            return None
        stamps = {one["Key"]: _stamp(one["Size"], one) for one in found.get("Contents", [])}
        if list(stamps) != sorted(stamps):
            return None
        return Page(prefix, first, max(stamps, default="") if found.get("IsTruncated") else None, stamps)


def _stamp(size: int, found: dict[str, Any]) -> Stamp:
    """In whole seconds, since some stores give a listing finer times than an object's own headers."""
    return [size, int(found["LastModified"].timestamp()) * 10**9]


def find(uri: str) -> tuple[Bucket, str] | None:
    """The bucket and key. None leaves it to pyarrow: another kind of store, no boto3, or options only pyarrow knows."""
    if not uri.startswith("s3://"):
        return None
    store, key = address(uri)
    return (bucket, key) if key and (bucket := _bucket(store)) else None


@functools.cache
def _bucket(store: str) -> Bucket | None:
    parts, region = urlsplit(store), open_store(store)[0].region
    options = dict(parse_qsl(parts.query))
    if "@" in parts.netloc or options.keys() - _UNDERSTOOD:
        return None
    endpoint = options.get("endpoint_override") or os.environ.get("AWS_ENDPOINT_URL_S3")
    if endpoint and "://" not in endpoint:
        endpoint = f"{options.get('scheme', 'https')}://{endpoint}"
    try:
        import boto3
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError
    except ImportError:
        return None
    try:
        config = Config(
            s3={"addressing_style": "path" if endpoint else "auto"},
            retries={"mode": "standard"},
            max_pool_connections=THREADS,
            ignore_configured_endpoint_urls=True,  # pyarrow does not read them, and both must reach one store
            request_checksum_calculation="when_required",  # not every store takes the newer checksums
            response_checksum_validation="when_required",
        )
        session = boto3.Session(region_name=region or "us-east-1")
        if session.get_credentials() is None:
            return None  # a public bucket, which pyarrow reads unsigned
        return Bucket(session.client("s3", endpoint_url=endpoint, config=config), parts.netloc)
    except (TypeError, BotoCoreError):  # a boto3 older than these settings, or a profile that it cannot load
        return None
