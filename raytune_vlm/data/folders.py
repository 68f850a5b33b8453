"""The units at a path: of its tables, or of a folder that the `datasets` library lays out, with its splits."""

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from raytune_vlm import storage
from raytune_vlm.data import compression, listing, tables
from raytune_vlm.errors import UserError
from raytune_vlm.settings import fingerprint, suggest

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def units(path: str, split: str | None, columns: Sequence[Sequence[str]], as_stored: bool) -> Iterator[tables.Unit]:
    files = listing.files_at(path)
    if (saved := _saved(path, files, "dataset_dict.json", "splits")) is not None:
        folder = storage.join(path, choose_split(path, split, saved))
        yield from in_split(units(folder, None, columns, as_stored), split)
        return
    if (saved := _saved(path, files, "state.json", "_data_files")) is not None:
        for file in (storage.join(path, storage.name(one["filename"])) for one in saved):
            if file not in files:
                raise UserError(f"{file} is missing, though state.json lists it")
            yield from tables.units(file, columns, as_stored)
        return
    read: list[str] = []
    if not listing.data_files(files) and any("/" in name and listing.is_image(name) for name in files.values()):
        yield from _class_folders(path, list(files.values()), split)
    else:
        read = listing.choose(path, files)
    splits = {file: top for file in read if _is_metadata(file) and (top := _split_folder(files[file]))}
    for file in read:
        whole = tables.units(file, columns, as_stored)
        if split and file in splits:
            name = split if _usual(split) == _usual(splits[file]) else splits[file]
            whole = tables.amended(whole, functools.partial(_default_split, name), name)
        yield from whole
    if not split and len(together := sorted(set(splits.values()))) > 1:
        yield tables.notice(path, f"the splits {', '.join(together)} are read as one; `split` chooses among them")
    others = [file for file in files if files[file] or compression.suffix(file) or not storage.is_folder(file)]
    yield from (tables.notice(*one) for one in listing.passed_over(others, read))


def _saved(path: str, files: Collection[str], name: str, key: str) -> Any:
    """What `save_to_disk` wrote under this key, or None in any other folder."""
    try:
        return storage.read_json(file)[key] if (file := storage.join(path, name)) in files else None
    except (ValueError, KeyError, TypeError):
        return None


def _is_metadata(file: str) -> bool:
    return storage.name(file).lower().startswith("metadata.")


def _usual(split: str) -> str:
    return _SPLITS.get(tables.field_name(split), tables.field_name(split))


def _split_folder(name: str) -> str | None:
    return next((part for part in name.split("/")[:-1] if part.lower() in _SPLITS), None)


def choose_split(place: str, wanted: str | None, known: Collection[str]) -> str:
    if wanted is None and len(known) != 1:
        raise UserError(f"{place} has several splits, so the source needs a `split`: {', '.join(known)}")
    alike = [name for name in known if wanted is None or _usual(name) == _usual(wanted)]
    if wanted not in known and len(alike) != 1:
        raise UserError(f"{place} has no split '{wanted}'; {suggest(str(wanted), known)}")
    return wanted if wanted and wanted in known else alike[0]


def in_split(whole: Iterable[tables.Unit], split: str | None) -> Iterable[tables.Unit]:
    """Records are chosen by their `split` field, so those of a data set's split are given one."""
    return tables.amended(whole, functools.partial(_set_split, split), split) if split else whole


def _set_split(split: str, record: dict[str, Any]) -> dict[str, Any]:
    own = next((key for key in record if tables.field_name(key) == "split"), None)
    if own is None:
        return {**record, "split": split}
    kept = {} if _usual(record[own]) == _usual(split) else {"original_split": record[own]}
    return {**kept, **record, own: split}


def _default_split(split: str, record: dict[str, Any]) -> dict[str, Any]:
    return record if "split" in map(tables.field_name, record) else {**record, "split": split}


def _class_folders(path: str, names: Sequence[str], split: str | None) -> Iterable[tables.Unit]:
    folders = {name: _split_folder(name) for name in names if listing.is_image(name)}
    if not (known := sorted({one for one in folders.values() if one})):
        if split:
            raise UserError(f"{path} has no split '{split}': none of its folders is named as one")
        return class_units(path, list(folders))
    chosen = choose_split(path, split, known)
    outside = [name for name, one in folders.items() if one is None]
    text = f"the image is not read, since it is in no split's folder ({len(outside):,} in all)"
    inside = in_split(class_units(path, [name for name, one in folders.items() if one == chosen]), split)
    return [*inside, *(tables.notice(storage.join(path, name), text) for name in outside[:1])]


def class_units(folder: str, images: Sequence[str]) -> Iterator[tables.Unit]:
    """A record for each image, labelled by its folder. They are mixed, since a pass shuffles only within a window."""

    def record(name: str) -> dict[str, Any]:
        label = f"/{name}".split("/")[-2]
        return {"id": name, "image": name, "label": None if not label or label == _split_folder(name) else label}

    return tables.inline_units(storage.join(folder, "*"), enumerate(map(record, sorted(images, key=fingerprint)), 1))
