"""gui.json, which is saved with a model's weights and says how the model writes positions."""

from raytune_vlm import storage
from raytune_vlm.errors import UserError

VERSION = 1
_FILE = "gui.json"
# As they were pre-trained, by how `model_type` begins: a mixture of experts adds `_moe` to it.
_OF_FAMILY = {"qwen2_5_vl": "pixels", "qwen3_vl": "thousandths", "qwen3_5": "thousandths"}


def write(folder: str, units: str, prompts: dict[str, object]) -> None:
    """Prompts that came from a model card have it under `card`."""
    storage.write_json(storage.join(folder, _FILE), {"version": VERSION, "coordinates": units, "prompts": prompts})


def saved_card(folder: str) -> dict[str, object] | None:
    return (storage.read_json(storage.join(folder, _FILE)) or {}).get("prompts", {}).get("card")


def read(folder: str) -> str | None:
    saved = storage.read_json(storage.join(folder, _FILE))
    if saved and saved["version"] > VERSION:
        raise UserError(f"{folder} was written by a later release of raytune_vlm; upgrade to use it")
    return saved and saved["coordinates"]


def of_family(model_type: str, first_release: bool = False) -> str:
    """The first release knew no kinds, and a run that it began goes on as it began."""
    if first_release and model_type not in ("qwen2_5_vl", "qwen3_vl"):
        return "relative"
    return next((units for kind, units in _OF_FAMILY.items() if model_type.startswith(kind)), "relative")
