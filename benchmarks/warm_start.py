"""Counts the requests of a warm start whose records, 100,000 images and cache are all in an S3 mock on loopback."""

import argparse
import io
import json
import logging
import os
import random
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

from PIL import Image

from benchmarks.measure import report
from raytune_vlm import storage
from raytune_vlm.data.blobs import entry_of
from raytune_vlm.data.features import FeatureStore
from raytune_vlm.jobs.prepare.features import training_visits, with_features
from raytune_vlm.jobs.prepare.splits import SPLITS, read_splits, training_plan
from raytune_vlm.recipe import Recipe, load_recipe


class Requests(logging.Handler):
    """Counts the lines of the mock's access log."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def emit(self, record: logging.LogRecord) -> None:
        if found := re.search(r"(GET|HEAD|PUT|POST|DELETE) (\S+) HTTP", record.getMessage()):
            kind = "LIST" if "list-type" in found[2] else found[1]
            place = re.search(r"images/|jsonl|manifests|shards-v|features-v|splits-v", found[2].replace("%2F", "/"))
            self.counts[f"{kind} {place[0].rstrip('/').removesuffix('-v') if place else 'other'}"] += 1


def fill(backend: Any, count: int) -> None:
    """Distinct images, which the records name in no order."""
    names = [f"{number:07}.png" for number in range(count)]
    for number, name in enumerate(names):
        Image.new("RGB", (8, 8), number).save(file := io.BytesIO(), "PNG")
        backend.put_object("bucket", f"data/images/{name}", file.getvalue(), disable_notification=True)
    random.Random(0).shuffle(names)
    records = ({"prompt": "what is red", "response": "top", "images": [f"images/{name}"]} for name in names)
    backend.put_object("bucket", "data/train.jsonl", "".join(json.dumps(one) + "\n" for one in records).encode())


def store_blanks(runtime: Any, task: Any, precision: str, store: FeatureStore, shards: Any, sink: Any) -> float:
    """No image is encoded: a warm start looks only at the manifests that say that a shard's features exist."""
    for _, keys in store.lacking(shards):
        store.blobs.write({key: entry_of(key, {}) for key in keys})
    return 0.0


def start(recipe: Recipe) -> dict[str, int]:
    from tests.harness import Laptop

    task, runtime, events = recipe.make_task(), Laptop(recipe.scale), list[Any]()
    splits = read_splits(task, recipe.data, runtime, events.append, without_ray=sys.maxsize)
    splits.accept(events.append)
    visits = training_visits(training_plan(recipe, task, splits), recipe, splits)
    splits = with_features(recipe, task, splits, visits, runtime, events.append, store_blanks)
    if not all(one.features for name in SPLITS for one in splits.sets[name]):
        sys.exit("the features were not cached")
    return splits.counts()


def build_cache(recipe: Recipe, backend: Any) -> None:
    """The first start, which is not measured. It takes the images straight from the mock's memory."""
    read, stamps = storage.read, storage.stamps
    uris = [f"s3://bucket/{key}" for key in backend.get_bucket("bucket").keys if key.endswith(".png")]
    known = dict(zip(uris, stamps(uris), strict=True))

    def read_here(uri: str) -> bytes:
        return backend.get_object("bucket", uri.removeprefix("s3://bucket/")).value if uri in known else read(uri)

    def stamps_here(uris: list[str]) -> list[Any]:
        return [known[uris[0]]] if len(uris) == 1 and uris[0] in known else stamps(uris)

    with mock.patch.multiple(storage, read=read_here, stamps=stamps_here):
        start(recipe)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100_000)
    count = parser.parse_args().images
    from tests import services, tiny

    os.environ.update(services.s3_variables(port := services.free_port()))
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.s3.models import s3_backends
    from moto.server import ThreadedMotoServer

    log = logging.getLogger("werkzeug")
    log.addHandler(requests := Requests())
    log.setLevel(logging.INFO)
    log.propagate = False
    (server := ThreadedMotoServer("127.0.0.1", port, verbose=False)).start()
    try:
        backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        backend.create_bucket("bucket", "us-east-1")
        fill(backend, count)
        with tempfile.TemporaryDirectory() as scratch:
            source = {"path": "s3://bucket/data/train.jsonl", "format": "pairs"}
            data = {"train": [source], "validation_share": 0.05, "cache": "s3://bucket/cache"}
            model = {"name": tiny.save_model("llava", Path(scratch, "model"))}
            recipe = load_recipe({"model": model, "data": data, "fast": {"features": True}})
            build_cache(recipe, backend)
            requests.counts.clear()
            samples = start(recipe)
        report("warm start", {"samples": samples, "requests": requests.counts.total(), "by_kind": requests.counts})
    finally:
        server.stop()


if __name__ == "__main__":
    main()
