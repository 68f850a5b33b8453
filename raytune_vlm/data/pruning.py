"""Lists what a cache holds, and deletes from it without disturbing the jobs that run on it."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pyarrow import fs

from raytune_vlm import storage
from raytune_vlm.data import claims
from raytune_vlm.storage import checksums

FOLDERS: tuple[str, ...] = ("shards-v1", "features-v1", "features-v2", "layers-v1", "graphs-v1", "references-v1")
FOLDERS += ("scores-v1", "scores-v2", "splits-v1", "splits-v2")
# Nothing else is ever touched, since the folder may be one of the user's own.
_OURS = re.compile(
    r"""shards-v1/(KEY\.(rows|images)\.parquet|manifests/(index-v\d+-)?KEY\.json)
    |features-v1/[^/]+/(shards/KEY|\w\w/KEY\.safetensors)
    |features-v2/[^/]+/(shards/KEY\.json|damage)
    |(features-v2|layers-v1)/[^/]+/blobs/KEY\.(bin|json)
    |graphs-v1/(KEY/(\d+\.npy|manifest\.json)|surveys(-v2)?/KEY\.json)
    |references-v1/KEY/\w+/KEY\.json
    |(scores|splits)-v\d/KEY\.json
    |.+/\.KEY\.part""".replace("KEY", "[0-9a-f]{32}"),
    re.VERBOSE,
)
_DRAFT_SECONDS = 24 * 3600  # a hidden file younger than this may still be being written


@dataclass
class Entry:
    """Files that are used and deleted together. The first goes first, since it says that the others are there."""

    name: str
    files: list[str] = field(default_factory=list)
    used: float = 0.0
    job: str = ""  # the last to use it, where that is known
    record: str = ""  # the claim that says so
    held: bool = False

    @property
    def kind(self) -> str:
        return self.name.partition("-")[0]


class Contents:
    def __init__(self, cache: str) -> None:
        self.cache, self._claims = cache, claims.read_claims(cache)
        found = dict(_files(cache))
        self._sizes = {file: info.size for file, info in found.items()}
        self.entries = sorted(self._dated(found), key=lambda entry: (entry.used, entry.name))  # longest unused first

    def _grouped(self, files: Sequence[str]) -> Iterator[Entry]:
        groups: dict[str, list[str]] = defaultdict(list)
        for file in files:
            parts = file.split("/")
            in_folder = parts[0].startswith(("features", "layers", "graphs", "references")) and len(parts) > 2
            whole = in_folder and not parts[1].startswith("surveys") and not parts[-1].startswith(".")
            groups["/".join(parts[:2]) if whole else _stem(file)].append(file)
        for name, members in groups.items():
            members.sort(key=lambda file: not ("/shards/" in file or file.endswith("/manifest.json")))
            yield from self._by_shard(name, members) if name.startswith("features") else [Entry(name, members)]

    def _by_shard(self, encoder: str, files: list[str]) -> list[Entry]:
        """An encoder's features, of which several shards may share some. Old markers do not say which are theirs."""
        markers = [file for file in files if "/shards/" in file]
        listed = storage.for_each(checksums.read_json, [storage.join(self.cache, one) for one in markers])
        if not all(listed):
            return [Entry(encoder, files)]
        stored: dict[str, list[str]] = defaultdict(list)  # an image's file; or a blob's index, and then the blob
        for file in sorted(set(files) - set(markers), reverse=True):
            stored[storage.name(_stem(file))].append(file)
        names = [one.get("stamps", one) for one in listed if one]
        entries = [
            Entry(_stem(marker), [marker, *(file for name in own for file in stored.get(name, ()))])
            for marker, own in zip(markers, names, strict=True)
        ]
        unlisted = sorted(set(files).difference(*(entry.files for entry in entries)))
        return entries + [Entry(encoder, unlisted)] * bool(unlisted)

    def _dated(self, found: Mapping[str, Any]) -> Iterator[Entry]:
        held = {name for one in self._claims.values() if claims.is_running(one) for name in one["held"]}
        last: dict[str, str] = {}
        for record, one in sorted(self._claims.items(), key=lambda pair: pair[1]["time"]):
            names = list(map(_stem, one["used"]))
            last |= dict.fromkeys([*names, *(name.partition("/shards/")[0] for name in names)], record)
        for entry in self._grouped(list(found)):
            entry.used, parts = max(found[file].mtime_ns for file in entry.files) / 1e9, entry.name.split("/")
            entry.held = any("/".join(parts[: at + 1]) in held for at in range(len(parts)))
            entry.held |= parts[-1].startswith(".") and time.time() < entry.used + _DRAFT_SECONDS
            if record := last.get(entry.name, ""):
                entry.record, entry.job = record, self._claims[record]["job"]
                entry.used = max(entry.used, self._claims[record]["time"])
            yield entry

    def sizes(self) -> list[int]:
        """What deleting the entries in turn would free. A shared file counts for the last that has it."""
        left, freed = Counter(file for entry in self.entries for file in entry.files), []
        for entry in self.entries:
            left.subtract(entry.files)
            freed.append(sum(self._sizes[file] for file in entry.files if not left[file]))
        return freed

    def choose(self, unused_since: float, most_bytes: float) -> dict[str, list[str]]:
        """The entries to delete, each with those of its files that no other needs."""
        left, total = Counter(file for entry in self.entries for file in entry.files), sum(self._sizes.values())
        chosen = {}
        for entry in self.entries:
            if not entry.held and (entry.used < unused_since or total > most_bytes):
                left.subtract(entry.files)
                chosen[entry.name] = [file for file in entry.files if not left[file]]
                total -= self.bytes_of(chosen[entry.name])
        return chosen

    def bytes_of(self, files: Sequence[str]) -> int:
        return sum(self._sizes[file] for file in files)

    def delete(self, chosen: Mapping[str, Sequence[str]]) -> None:
        """Call it under a claim of the kind `PRUNING`, taken before the contents were listed."""
        for files in chosen.values():
            markers = [file for file in files if "/shards/" in file] or files[:1]
            for some in (markers, files[len(markers) :]):
                storage.for_each(storage.delete, [storage.join(self.cache, file) for file in some])
        kept = [entry for entry in self.entries if entry.name not in chosen]
        needed = {entry.record for entry in kept}
        for record, one in self._claims.items():
            if record not in needed and not claims.is_running(one):
                storage.delete(record)


def _stem(path: str) -> str:
    return re.sub(r"(\.rows|\.images)?\.(parquet|json|safetensors|bin)$", "", path)


def _files(cache: str) -> Iterator[tuple[str, Any]]:
    for folder in FOLDERS:
        filesystem, path = storage.locate(storage.join(cache, folder))
        for info in filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=True)):
            if info.is_file and _OURS.fullmatch(name := folder + info.path[len(path) :]):
                yield name, info
