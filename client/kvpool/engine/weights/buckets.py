"""List the objects of a model in a bucket, with their versions.

The clients are those of vLLM's loader, Run:ai Model Streamer, so they have its endpoint and its credentials. It
offers them under private names only. If a release moves them, the engine runs without the pool.
"""

import importlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from kvpool.engine.stand_down import Unsupported

LIST_SECONDS = 30.0


class BucketObject(NamedTuple):
    name: str
    version: str  # an ETag or a generation
    size: int
    written: float  # seconds since the epoch


def is_url(source: str) -> bool:
    return urlsplit(source).scheme in _STORES


def list_objects(url: str) -> list[BucketObject]:
    """Return all below `url`, named from there."""
    parts = urlsplit(url)
    prefix = f"{parts.path.strip('/')}/".removeprefix("/")
    listing: Future[list[BucketObject]] = Future()

    def ask() -> None:
        try:
            listing.set_result(list(_STORES[parts.scheme](parts.netloc, prefix)))
        except Exception as error:
            listing.set_exception(error)

    # The clients retry for minutes, and the engine's start must not wait for that.
    threading.Thread(target=ask, name="kvpool-bucket", daemon=True).start()
    try:
        objects = listing.result(LIST_SECONDS)
    except Exception as error:
        # Not the error's text, which can quote a signed URL.
        raise Unsupported(
            f"The objects at {url} could not be listed ({type(error).__name__}), so nothing tells which weights they "
            "hold. Let the pod list them, and restart it."
        ) from error
    if not all(each.version for each in objects):
        raise Unsupported(f"The objects at {url} have no ETags. Load the model from a folder to use the pool.")
    return sorted(each._replace(name=each.name.removeprefix(prefix)) for each in objects)


def _s3(bucket: str, prefix: str) -> Iterator[BucketObject]:
    client = _streamer("s3")._build_s3_client(None)
    for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
        for each in page.get("Contents", ()):
            yield BucketObject(each["Key"], each.get("ETag", ""), each["Size"], each["LastModified"].timestamp())


def _google(bucket: str, prefix: str) -> Iterator[BucketObject]:
    for blob in _streamer("gcs")._create_client().list_blobs(bucket, prefix=prefix):
        yield BucketObject(blob.name, str(blob.generation or ""), blob.size, blob.time_created.timestamp())


def _azure(container: str, prefix: str) -> Iterator[BucketObject]:
    for blob in _streamer("azure")._create_client().get_container_client(container).list_blobs(prefix):
        yield BucketObject(blob.name, blob.etag, blob.size, blob.last_modified.timestamp())


def _streamer(store: str) -> Any:
    return importlib.import_module(f"runai_model_streamer_{store}.files.files")


_STORES: dict[str, Callable[[str, str], Iterator[BucketObject]]] = {"s3": _s3, "gs": _google, "az": _azure}
