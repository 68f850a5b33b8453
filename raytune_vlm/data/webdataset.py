"""Cuts a WebDataset tar into pieces. Members that share a name up to its first dot are one record."""

import functools
import io
import itertools
import json
import tarfile
from collections.abc import Iterator
from typing import Any

from raytune_vlm.data import compression
from raytune_vlm.data.arrow import Piece
from raytune_vlm.data.changes import Extract
from raytune_vlm.errors import RecordError, UserError

RECORD_LIMIT = 1 << 28
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
_TEXTS = ("txt", "text", "cls", "caption", "transcript")
_PIECE_BYTES = 1 << 27


def _key(member: tarfile.TarInfo) -> str:
    folder, slash, name = member.name.removeprefix("./").rpartition("/")
    return folder + slash + name.partition(".")[0]


def _samples(archive: tarfile.TarFile) -> Iterator[tuple[str, list[tarfile.TarInfo]]]:
    members = (one for one in archive if not one.isdir() and not one.name.rpartition("/")[2].startswith("."))
    return ((key, list(group)) for key, group in itertools.groupby(members, _key))


def pieces(file: str, records: int) -> Iterator[Piece]:
    seen: set[str] = set()
    spans: list[list[int]] = []  # the start, records and bytes of each piece
    try:
        with compression.opened(file) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
            for key, members in _samples(archive):
                if key in seen:
                    raise UserError(f"{file}: the members of '{key}' lie apart; pack them with `tar --sort=name`")
                if (size := sum(one.size for one in members)) > RECORD_LIMIT:
                    raise UserError(f"{file}: '{key}' is over 256 MiB, the limit for a record")
                if not spans or spans[-1][1] == records or spans[-1][2] >= _PIECE_BYTES:
                    spans.append([members[0].offset, 0, 0])
                seen.add(key)
                spans[-1][1] += 1
                spans[-1][2] += size
            end = archive.offset
    except tarfile.TarError as error:
        raise UserError(f"{file} is not a readable tar file: {error}") from None
    if compression.read_range(file, end, end + tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise UserError(f"{file} is cut short or damaged after {len(seen)} record(s)")  # tarfile only stops there
    with compression.opened(file) as stream:
        compression.skip(stream, spans[0][0] if spans else 0)
        for (start, count, _), (stop, *_) in itertools.pairwise([*spans, [end]]):
            extract = Extract.of(stream, [(start, stop)])
            yield count, extract.digest, functools.partial(_records, extract)


def _records(extract: Extract, file: str) -> Iterator[Any]:
    with tarfile.open(fileobj=io.BytesIO(extract.read(file)), mode="r:") as archive:
        for key, members in _samples(archive):
            try:
                yield _record(key, _contents(archive, members))
            except RecordError as error:
                yield RecordError(f"{key}: {error}")


def _contents(archive: tarfile.TarFile, members: list[tarfile.TarInfo]) -> dict[str, bytes]:
    contents = {}
    for member in members:
        name = member.name.rpartition("/")[2]
        if name in contents or not (opened := member.isfile() and archive.extractfile(member)):
            raise RecordError(f"{name} is there twice" if name in contents else f"{name} is a link, not a file")
        contents[name] = opened.read()
    return contents


def _record(key: str, contents: dict[str, bytes]) -> dict[str, Any]:
    images = {name: content for name, content in contents.items() if name.lower().endswith(IMAGE_SUFFIXES)}
    record: dict[str, Any] = {}
    for name in (name for name in contents if name not in images):
        for field, value in _fields(name, contents[name]).items():
            if record.setdefault(field, value) is not value and record[field] != value:
                raise RecordError(f"two of its members give '{field}'")
    if images:
        given = record.pop("image", None) or record.pop("images", None) or list(images)
        names = [str(one).rpartition("/")[2] for one in (given if isinstance(given, list) else [given])]
        if len(names) != len(images):
            raise RecordError(f"its JSON names {len(names)} image(s), and it has {len(images)}")
        cells = [{"bytes": images[name], "path": name} for name in (names if {*names} == {*images} else images)]
        record["image"] = cells if len(cells) > 1 else cells[0]
    return {"id": key, **record}


def _fields(name: str, content: bytes) -> dict[str, Any]:
    """`a.txt` gives `txt`, `a.answer.txt` gives `answer`, and `a.json` its own fields. Other kinds stay bytes."""
    extension = name.partition(".")[2].lower() or name
    field, _, kind = extension.rpartition(".")
    if kind not in (*_TEXTS, "json"):
        return {extension: content}
    try:
        text = content.decode("utf-8-sig")
        value = json.loads(text) if kind == "json" else text.strip()
    except (ValueError, RecursionError) as error:
        raise RecordError(f"{name} is not {'valid JSON' if kind == 'json' else 'UTF-8 text'}: {error}") from None
    return value if isinstance(value, dict) and not field else {field or kind: value}
