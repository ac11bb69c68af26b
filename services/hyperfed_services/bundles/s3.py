"""Keeps bundles' files in an S3 bucket. boto3 finds the credentials, as AWS's own tools do."""

import os
import shutil
import tempfile
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from typing import IO

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from hyperfed.errors import ConfigError, UnavailableError

_CONFIG = Config(
    connect_timeout=5,
    read_timeout=60,
    retries={"mode": "standard", "total_max_attempts": 2},
    max_pool_connections=100,
    # Many servers other than AWS's refuse the newer checksums, and the files have their own.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
_ABSENT = ("NoSuchKey", "404", "InvalidRange")


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        fault = error.response.get("Error", {})
        if fault.get("Code") in _ABSENT:
            raise FileNotFoundError from None
        text = f"{fault.get('Code')}: {fault.get('Message')}"
        raise UnavailableError(
            f"its S3 store answered {error.operation_name} with {text}"
        ) from None
    except BotoCoreError as error:
        raise UnavailableError(f"its S3 store failed: {error}") from None


class Bucket:
    """An upload waits in a nameless temporary file, and goes in one request to leave no parts."""

    def __init__(self, url: str, endpoint: str) -> None:
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix.strip('/')}/".removeprefix("/")
        if not self._bucket:
            raise ConfigError(f"--bundle-store {url} names no bucket; write s3://BUCKET/PREFIX")
        try:
            # boto3 itself reads only AWS_DEFAULT_REGION.
            session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)
            self._s3 = session.client("s3", endpoint_url=endpoint or None, config=_CONFIG)
        except (BotoCoreError, ValueError) as error:
            raise ConfigError(f"can't use --bundle-store {url}: {error}") from None

    def _at(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name}

    def free_bytes(self) -> int:
        return shutil.disk_usage(tempfile.gettempdir()).free

    def create(self, name: str) -> IO[bytes]:
        return tempfile.TemporaryFile(prefix="hyperfed-")

    def save(self, name: str, file: IO[bytes]) -> None:
        file.seek(0)
        with _translated():
            self._s3.put_object(**self._at(name), Body=file)

    def read(self, name: str, offset: int, count: int) -> Generator[bytes]:
        with _translated():
            answer = self._s3.get_object(**self._at(name), Range=f"bytes={offset}-")
            with closing(answer["Body"]) as body:
                while data := body.read(count):
                    while len(data) < count and (more := body.read(count - len(data))):
                        data += more
                    yield data

    def size(self, name: str) -> int | None:
        with suppress(FileNotFoundError), _translated():
            return int(self._s3.head_object(**self._at(name))["ContentLength"])
        return None

    def sizes(self) -> dict[str, int]:
        where = {"Bucket": self._bucket, "Prefix": self._prefix, "Delimiter": "/"}
        with _translated():
            pages = self._s3.get_paginator("list_objects_v2").paginate(**where)
            objects = (each for page in pages for each in page.get("Contents", ()))
            return {each["Key"].removeprefix(self._prefix): each["Size"] for each in objects}

    def put(self, name: str, data: bytes) -> None:
        with _translated():
            self._s3.put_object(**self._at(name), Body=data)

    def walk(self, folder: str) -> Iterator[tuple[str, int]]:
        where = {"Bucket": self._bucket, "Prefix": self._prefix + folder}
        with _translated():
            for page in self._s3.get_paginator("list_objects_v2").paginate(**where):
                for each in page.get("Contents", ()):
                    yield each["Key"].removeprefix(self._prefix), each["Size"]

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError), _translated():
            self._s3.delete_object(**self._at(name))
