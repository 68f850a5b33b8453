"""A language model before its weights load: its files, family and tokeniser. Loader processes need no torch for it."""

import copy
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from raytune_vlm.data.batches import Arrays, Batch, Sample
from raytune_vlm.data.images import decode
from raytune_vlm.data.video import as_clip
from raytune_vlm.errors import UserError
from raytune_vlm.lm import image_forms
from raytune_vlm.lm.collate import Collator
from raytune_vlm.lm.grammar import require_decodable
from raytune_vlm.lm.settings import ChatOptions
from raytune_vlm.lm.tokens import Tokeniser
from raytune_vlm.models import decoders, experts
from raytune_vlm.models.families import family_of
from raytune_vlm.models.families.generic import GENERIC, Generic
from raytune_vlm.models.files import check_base, earlier_weights, find_model
from raytune_vlm.models.footprint import Activations, of_language_model
from raytune_vlm.models.settings import FastSettings, LoraSettings, ModelSettings
from raytune_vlm.settings import fingerprint

_TOKENS_VERSION = 2  # raise it when the same conversation would give other tokens
_tokenisers: dict[tuple[str, str], Tokeniser] = {}  # a loader process gets a new copy of the spec with every call


class FrozenLayers(NamedTuple):
    layers: int  # how many, from the lowest
    folder: str  # in which their output is kept


class ModelSpec:
    cached_layers: FrozenLayers | None = None

    def __init__(
        self, model: ModelSettings, lora: LoraSettings, fast: FastSettings, options: ChatOptions, section: str
    ) -> None:
        """`section` is where the recipe has the options."""
        self.model, self.lora, self.fast, self.options, self.section = model, lora, fast, options, section
        self.files, self.adapter = find_model(model), earlier_weights(model)[0]
        self.family, self._notes = family_of(self.files.config), check_base(self.adapter, self.files)
        self._take_path(decoders.why_not_packable(self.files.config, options.max_length, model.trust_remote_code))

    def _take_path(self, why_not_packed: str | None) -> None:
        self.why_not_packed = why_not_packed
        if why_not_packed and self.family.towers:
            self.family = Generic(towers=self.family.towers, bare_template=self.family.bare_template)
        # The generic path keeps an image's own ids in the shards, so a model that left it has other shards and runs.
        fast = self.family.towers and not why_not_packed
        left = fast and decoders.left_generic_path(self.files.config, self.options.max_length)
        self.path_key = ["numbered images"] if left else []
        self.key = self.tokens_key(self.options.for_shards())

    def as_first_released(self) -> "ModelSpec":
        """For a run that began before its model had fast paths: it resumes on the same shards, in the same order."""
        earlier = copy.copy(self)
        if self.path_key:
            earlier.family = self.family if decoders.first_release_knew(self.files.config) else GENERIC
            earlier._take_path("this run began without them; a new run has them")
        return earlier

    def tokens_key(self, options: dict[str, Any]) -> str:
        remote = ["remote code"] * self.model.trust_remote_code
        return fingerprint(_TOKENS_VERSION, self.files.text_key, self.model.processor, options, *remote, *self.path_key)

    @property
    def tokeniser(self) -> Tokeniser:
        if (key := (self.key, self.section)) not in _tokenisers:
            from raytune_vlm.models.loading import load_processor

            processor = load_processor(self.files, self.model)
            _tokenisers[key] = Tokeniser(processor, self.family, self.options, self.section, self.files.config)
        return _tokenisers[key]

    def check(self) -> list[str]:
        model, lora, reason = self.model, self.lora, self.why_not_packed
        if reason and (self.fast.liger or self.fast.compile or model.attention == "flash"):
            raise UserError(f"fast.liger, fast.compile and flash attention need the fast paths, but {reason}")
        if model.attention == "flash" and not (self.fast.packing or self.fast.shared_prefix):
            raise UserError("model.attention: flash works on packs, so it needs fast.packing or fast.shared_prefix")
        if model.quantization and model.parts.get("language", "lora" if lora.rank else "full") == "full":
            raise UserError("model.quantization: quantised weights cannot train in full; use LoRA")
        if self.options.json_schema is not None:
            require_decodable(self.options.json_schema)
        moved = bool(self.adapter) and self.files.name != model.name
        notes = self._notes + [f"The adapter goes on {self.files.name}, which it was trained over."] * moved
        notes += experts.notes(self.files.config, model, lora, packed=not reason)
        chooses = model.parts or model.freeze_layers or lora.targets or lora.regex or lora.exclude
        if chooses or reason or self.adapter:  # worth the seconds that importing the model's code takes
            from raytune_vlm.models import saving, tuning

            skeleton, selection = self.skeleton()
            if self.adapter:
                tuning.apply(skeleton, selection, lora)
                saving.match_adapter(self.adapter, skeleton, lora)
        off = "Cached image features, packing" if self.family.generic else "Packing"
        return notes + [f"{off} and shared prefixes are off: {reason}."] * bool(reason)

    def skeleton(self) -> tuple[Any, Any]:
        """The model without weights, and which of its modules are to train."""
        from raytune_vlm.models import loading, tuning

        skeleton = loading.load_skeleton(self.files, self.model)
        return skeleton, tuning.select(skeleton, self.family.towers_in(skeleton), self.model, self.lora)

    def frozen_layers(self) -> int:
        """How many of the decoder's layers lie below the first that trains. The last is never counted."""
        names = [*self.lora.exclude, *(self.lora.targets or ())]
        by_layer = self.model.freeze_layers or self.lora.last or self.lora.regex or re.search(r"\d", "".join(names))
        if self.why_not_packed or not by_layer:
            return 0
        (skeleton, chosen), start = self.skeleton(), f"{self.family.decoder}.layers."
        trained = [*chosen.routed, *chosen.lora.get("language", ()), *chosen.full.get("language", ())]
        layers = [int(name.removeprefix(start).split(".")[0]) for name in trained if name.startswith(start)]
        return min(layers, default=len(skeleton.get_submodule(self.family.decoder).layers) - 1)

    def activations(self, model: Any) -> Activations:
        return of_language_model(model, self)

    def pixels(self, image: bytes) -> Arrays:
        clip = as_clip(image)
        return self.tokeniser.clips.pixels(clip) if clip else self.tokeniser.pixels(decode(image))

    def collate(self, samples: Sequence[Sample], budget: int, padded: bool = False) -> list[Batch]:
        """Of rows with `Tokens.columns`. They are padded where they cannot be packed."""
        budget = 1 if decoders.why_alone(self.files.config, self.options.max_length) else budget
        share, mix = self.fast.shared_prefix, self.fast.packing
        collator = Collator(self.family, self.pixels, share, mix, padded or bool(self.why_not_packed))
        if self.family.lone_images_differ:
            return image_forms.collate(collator, samples, budget)
        generic = self.tokeniser.generic if self.family.generic else None  # other families need no processor here
        return generic.collate(collator, samples, budget) if generic else collator(samples, budget)
