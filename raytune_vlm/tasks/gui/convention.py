"""gui.json, which is saved with a model's weights and says how the model writes positions."""

from raytune_vlm import storage
from raytune_vlm.errors import UserError

VERSION = 1
_FILE = "gui.json"
_OF_FAMILY = {"qwen2_5_vl": "pixels", "qwen3_vl": "thousandths"}  # as they were pre-trained


def write(folder: str, units: str, prompts: dict[str, object]) -> None:
    storage.write_json(storage.join(folder, _FILE), {"version": VERSION, "coordinates": units, "prompts": prompts})


def read(folder: str) -> str | None:
    saved = storage.read_json(storage.join(folder, _FILE))
    if saved and saved["version"] > VERSION:
        raise UserError(f"{folder} was written by a later release of raytune_vlm; upgrade to use it")
    return saved and saved["coordinates"]


def of_family(model_type: str) -> str:
    return _OF_FAMILY.get(model_type, "relative")
