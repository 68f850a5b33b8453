"""What the runtime reads of a recipe, for a machine without pydantic or pyarrow. A test compares the two."""

import json
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from raytune_vlm.models.decoders import why_not_packable
from raytune_vlm.models.families import family_of
from raytune_vlm.models.footprint import Activations, of_language_model

DEFAULTS: dict[str, dict[str, Any]] = {
    "model": {"attention": "auto", "quantization": None, "double_quantization": True, "trust_remote_code": False}
    | {"processor": {}, "parts": {}, "freeze_layers": 0},
    "lora": {"rank": 8, "alpha": 16, "dropout": 0, "targets": None, "regex": None, "exclude": [], "last": None},
    "fast": dict.fromkeys(("shared_prefix", "packing", "label_logits", "fused_layers"), True)
    | {"liger": False, "compile": False},
}


class _Section(SimpleNamespace):
    def model_copy(self, update: dict[str, Any]) -> "_Section":
        return _Section(**vars(self) | update)


class BareSpec:
    """Takes the place of `ModelSpec` for a local model. Its answers are token ids, since its samples are."""

    adapter, cached_layers, options = None, None, SimpleNamespace(json_schema=None)
    tokeniser = SimpleNamespace(stop_ids=[0], text=lambda ids, **_: ids)

    def __init__(self, folder: Path, overrides: Sequence[str] = ()) -> None:
        sections = {name: dict(values) for name, values in DEFAULTS.items()}
        for override in overrides:
            key, _, text = override.partition("=")
            section, _, name = key.partition(".")
            if name not in sections.get(section, ()):
                known = ", ".join(f"{section}.{name}" for section in sections for name in sections[section])
                raise SystemExit(f"'{key}' cannot be set here; choose from {known}")
            try:
                sections[section][name] = json.loads(text)
            except ValueError:
                sections[section][name] = text
        self.model, self.lora, self.fast = (_Section(**values) for values in sections.values())
        config = json.loads((folder / "config.json").read_text())
        self.files = SimpleNamespace(
            name=str(folder), config=config, weights_key="", folder=lambda weights: str(folder)
        )
        self.family, self.why_not_packed = family_of(config), why_not_packable(config, 4096, remote_code=False)

    def activations(self, model: Any) -> Activations:
        return of_language_model(model, self)
