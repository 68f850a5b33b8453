"""An entry of LLaMA-Factory's dataset_info.json, as a source."""

import json
from typing import Any

from raytune_vlm import storage
from raytune_vlm.data.tables import read_text
from raytune_vlm.settings import suggest

_SHARED = {"system": "system", "tools": "tools", "images": "image", "videos": "video", "kto_tag": "label"}
_SHARED |= {"chosen": "chosen", "rejected": "rejected"}
_JUDGED = {"instruction": "prompt", "output": "completion", "conversations": "messages"}  # in pairs and for KTO
_COLUMNS = {  # its names for columns, and ours
    "alpaca": {"prompt": "instruction", "query": "input", "response": "output", "history": "history", **_SHARED},
    "sharegpt": {"messages": "conversations", **_SHARED},
    "openai": {"messages": "messages", **_SHARED},
}
_ROLES = {"user": "user", "assistant": "assistant", "observation": "tool", "function": "tool_call", "system": "system"}


def source_of(path: str, name: str) -> dict[str, Any]:
    """Raises ValueError for an entry that cannot be read as LLaMA-Factory would read it."""
    file = storage.join(path, "dataset_info.json") if storage.is_folder(path) else path
    entries = json.loads(read_text(file)) if storage.exists(file) else None
    if not isinstance(entries, dict):
        raise ValueError(f"{file} is missing, or is not LLaMA-Factory's dataset_info.json")
    if not isinstance(entry := entries.get(name), dict):
        raise ValueError(f"{file} has no entry '{name}'; {suggest(name, entries)}"[:400])
    formatting, tags, folder = entry.get("formatting", "alpaca"), entry.get("tags") or {}, storage.parent(file)
    given = {key: column for key, column in (entry.get("columns") or {}).items() if column}
    known = {"file_name", "formatting", "columns", "tags", "ranking", "ms_hub_url", "om_hub_url"}
    on_hub = {"dataset": entry.get("hf_hub_url"), "config": entry.get("subset"), "split": entry.get("split", "train")}
    known |= {"hf_hub_url", "subset", "split"} if on_hub["dataset"] else set()
    unknown = (entry.keys() - known) | (given.keys() - _COLUMNS.get(formatting, {}).keys())
    unknown |= tags.keys() - {f"{tag}_tag" for tag in ("role", "content", *_ROLES)}
    refusals = {
        "has both `ranking` and a `kto_tag`": entry.get("ranking") and "kto_tag" in given,
        "names a `chosen` or a `rejected` column without `ranking: true`": not entry.get("ranking")
        and given.keys() & {"chosen", "rejected"},
        f"has the formatting '{formatting}', which is not offered": formatting not in _COLUMNS,
        "is plain text for pre-training, without answers": given.keys() == {"prompt"} and given["prompt"] == "text",
        f"has `{min(unknown, default='')}`, which is not offered": unknown,
        "names no file, and no data set on the Hugging Face hub": not (on_hub["dataset"] or "file_name" in entry),
    }
    for reason in (reason for reason, applies in refusals.items() if applies):
        raise ValueError(f"the entry '{name}' {reason}")
    fields = {_COLUMNS[formatting][key]: column for key, column in given.items()}
    if judged := "preference" if entry.get("ranking") else "kto" if "kto_tag" in given else None:
        usual = {"alpaca": {"prompt": "instruction", "input": "input"}, "sharegpt": {"messages": "conversations"}}
        fields = usual.get(formatting, {}) | {_JUDGED.get(name, name): column for name, column in fields.items()}
    return {
        **(on_hub if on_hub["dataset"] else {"path": storage.join(folder, entry["file_name"])}),
        "format": judged or formatting.replace("openai", "messages"),
        "images": folder if given.keys() & {"images", "videos"} else None,
        "fields": fields | {key: tags[f"{key}_tag"] for key in ("role", "content") if f"{key}_tag" in tags},
        "roles": {tags[f"{tag}_tag"]: role for tag, role in _ROLES.items() if f"{tag}_tag" in tags},
    }
