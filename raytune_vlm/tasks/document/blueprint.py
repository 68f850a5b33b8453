"""Settles which Cream a recipe means: its checkpoints, its configuration and what trains. Imports no torch."""

from typing import Any

import numpy as np

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.models.families import family_of
from raytune_vlm.models.files import ModelFiles, check_base, digest_files, earlier_weights, find_model
from raytune_vlm.models.settings import Mode, ModelSettings
from raytune_vlm.settings import fingerprint, suggest
from raytune_vlm.tasks.document import inputs
from raytune_vlm.tasks.document.settings import DocumentModel, DocumentOptions

MODEL_TYPE, VERSION = "raytune_cream", 1
ADAPTER, MERGED = "adapter", "llm"  # the folders, inside a saved Cream, of its language model's LoRA or whole weights
MODULES = {  # of each part besides `embeddings`; the first match wins
    "vision": "vision",
    "bridge": "bridge",
    "aux_layers": "aux.stack",
    "aux_embeddings": "aux",
    "decoder": "decoder",
    "contrast": "contrast",
    "queries": "queries",
    "projector": "projector",
}
_DEFAULTS = {"max_patches": 3072, "max_ocr_tokens": 1024, "max_text_tokens": 128, "dropout": 0.1}
_TEXT_KEYS = ["model_type", "vocab_size", "d_model", "activation_function", "scale_embedding"]
_TEXT_KEYS += [f"{side}_{key}" for side in ("encoder", "decoder") for key in ("attention_heads", "ffn_dim")]
_vocabularies: dict[str, inputs.Vocabulary] = {}  # a loader process gets a new copy of the task with every call


def is_cream(files: ModelFiles) -> bool:
    return files.config.get("model_type") in ("bart", "mbart", MODEL_TYPE)


def _find(key: str, settings: ModelSettings) -> ModelFiles:
    try:
        return find_model(settings)
    except UserError as error:
        raise UserError(str(error).replace("model.name", key, 1)) from None


def _depth(key: str, wanted: int | None, available: int) -> int:
    if wanted is not None and wanted > available:
        raise UserError(f"model.{key}: the checkpoint has only {available} layers")
    return available if wanted is None else wanted


class Blueprint:
    def __init__(self, model: DocumentModel, options: DocumentOptions) -> None:
        if earlier_weights(model)[0]:
            raise UserError("model.init_from: it takes a run of Cream; give a saved Cream as model.name")
        self.model, self.options, self.text = model, options, find_model(model)
        self.saved = self.text.config["model_type"] == MODEL_TYPE
        self.pretrained = model.pretrained or self.saved  # a trained run keeps the key that it started with
        self.vision: ModelFiles | None = None
        self.config = self._continued(model) if self.saved else self._fresh(model)
        self.config |= model.model_dump(include=set(_DEFAULTS), exclude_none=True)
        self.llm_settings, self.llm, self.adapter = self._language_model(model)
        self.notes = check_base(self.adapter, self.llm) if self.llm else []
        if model.queries and not self.llm:
            raise UserError("model.queries needs model.llm")
        if options.query_loss and not self.llm:
            raise UserError("document.query_loss needs model.llm")
        self.config["queries"] = (self.config["queries"] or model.queries or 224) if self.llm else 0
        if self.llm and self.config.get("llm_weights") != MERGED:
            self.config |= {"llm": self.llm.name, "llm_revision": self.llm.commit}
        needed = {"aux": self.config["max_ocr_tokens"], "decoder": self.text_limit}
        self.config |= {f"{k}_positions": max(self.config[f"{k}_positions"], n) for k, n in needed.items()}
        self.sees = bool(self.config["vision"]) and options.inputs != "ocr"
        self.reads = bool(self.config["aux_layers"]) and options.inputs != "pixels"
        if not (self.sees or self.reads):
            raise UserError(f"document.inputs is {options.inputs}, and the model has no encoder for that")
        self.contrasts = bool(options.contrastive) and self.sees and self.reads
        self.taught = self.config["queries"] if options.query_loss else 0  # queries that have a token to predict
        self.parts = self._parts(model.parts)

    def _fresh(self, model: DocumentModel) -> dict[str, Any]:
        text, vision = self.text.config, None
        if model.vision_layers != 0:
            if not model.vision:
                raise UserError("model.vision: name the image encoder to start from, or set model.vision_layers to 0")
            self.vision = _find("model.vision", ModelSettings(name=model.vision))
            vision = dict(self.vision.config)
            if vision.get("model_type") == "clip":
                vision = vision["vision_config"] | {"model_type": "clip_vision_model"}
            if vision.get("model_type") not in ("dinov2", "clip_vision_model"):
                raise UserError(f"model.vision: {model.vision} is not a DINOv2 or CLIP model")
            vision = {"patch_size": 32, "hidden_size": 768, "num_hidden_layers": 12} | vision  # CLIP omits defaults
            vision["num_hidden_layers"] = _depth("vision_layers", model.vision_layers, vision["num_hidden_layers"])
            vision["patch_size"] = model.patch_size or vision["patch_size"]
            for key in ("out_features", "out_indices", "stage_names", "_name_or_path"):  # a backbone's, or a path
                vision.pop(key, None)
        elif model.patch_size:
            raise UserError("model.patch_size needs an image encoder, and model.vision_layers is 0")
        return _DEFAULTS | {
            "format_version": VERSION,
            "text": {key: text[key] for key in _TEXT_KEYS if key in text},
            "vision": vision,
            "aux_layers": _depth("aux_layers", model.aux_layers, text["encoder_layers"]),
            "decoder_layers": _depth("decoder_layers", model.decoder_layers, text["decoder_layers"]),
            "aux_positions": text["max_position_embeddings"],
            "decoder_positions": text["max_position_embeddings"],
            "reading_order": model.reading_order is not False,
            "queries": 0,
        }

    def _continued(self, model: DocumentModel) -> dict[str, Any]:
        config = {key: value for key, value in self.text.config.items() if key not in ("auto_map", "dtype")}
        if config["format_version"] > VERSION:
            raise UserError(f"{self.text.name} was written by a later release; upgrade raytune_vlm")
        built = {key: config[key] for key in ("aux_layers", "decoder_layers", "reading_order")}
        built["vision_layers"] = config["vision"]["num_hidden_layers"] if config["vision"] else 0
        built["patch_size"] = config["vision"] and config["vision"]["patch_size"]
        built["queries"] = config["queries"] or model.queries
        for key, value in built.items():
            if getattr(model, key) not in (None, value):
                raise UserError(f"model.{key}: the saved Cream was built with {value}, and that cannot change")
        return config

    def _language_model(self, model: DocumentModel) -> tuple[ModelSettings, ModelFiles | None, str | None]:
        """Its settings and files, and the adapter that a saved Cream has for it."""
        merged, adapter = (storage.join(self.text.name, folder) for folder in (MERGED, ADAPTER))
        extra = self.config.get("llm_weights")
        if extra and (self.text.commit or not storage.is_folder(storage.join(self.text.name, extra))):
            raise UserError(f"model.name: {self.text.name} must be a folder that holds its `{extra}` subfolder")
        if extra == MERGED and model.llm not in (None, self.config["llm"]):
            raise UserError(f"model.llm: the saved Cream holds its own language model, a merge of {self.config['llm']}")
        name = merged if extra == MERGED else model.llm or self.config.get("llm")
        keys = {"trust_remote_code", "attention", "quantization", "double_quantization", "freeze_layers"}
        revision = self.config.get("llm_revision") if name == self.config.get("llm") else None
        settings = ModelSettings.model_construct(name=name or "", revision=revision, **model.model_dump(include=keys))
        files = _find("model.llm", settings) if name else None
        if files and family_of(files.config).towers:
            raise UserError(f"model.llm: {name} must be a text model")
        return settings, files, adapter if extra == ADAPTER else None

    def _parts(self, given: dict[str, Mode]) -> dict[str, Mode]:
        """By default all that is used trains. The token table does not, if a part that reads it is frozen."""
        has_vision, has_aux = bool(self.config["vision"]), bool(self.config["aux_layers"])
        used = {"embeddings": True, "decoder": True}
        used |= dict.fromkeys(("vision", "bridge") * has_vision, self.sees)
        used |= dict.fromkeys(("aux_embeddings", "aux_layers") * has_aux, self.reads)
        used |= dict.fromkeys(("contrast",) * (has_vision and has_aux), self.contrasts)
        used |= dict.fromkeys(("queries", "projector") * bool(self.llm), True)
        for part, mode in given.items():
            if part not in used:
                raise UserError(f"model.parts: this Cream has no '{part}'; {suggest(part, used)}")
            if mode == "lora":
                raise UserError(f"model.parts.{part}: Cream's parts are `frozen` or `full`; LoRA goes on model.llm")
        used["embeddings"] = "frozen" not in (given.get("decoder"), given.get("aux_embeddings"))
        return {part: given.get(part, "full" if wanted else "frozen") for part, wanted in used.items()}

    @property
    def text_limit(self) -> int:
        """Most positions of one sample in the decoder, and in the language model."""
        return self.config["queries"] + self.config["max_text_tokens"]

    @property
    def frozen(self) -> list[str]:
        """The encoders in use whose output never changes."""
        needs = {"vision": ["vision"] * self.sees, "aux": ["embeddings", "aux_embeddings", "aux_layers"] * self.reads}
        return [name for name, parts in needs.items() if parts and all(self.parts[p] == "frozen" for p in parts)]

    def encoders_key(self) -> str:
        keys = [(files.weights_key, files.text_key) for files in (self.text, self.vision) if files]
        return fingerprint(keys) if self.pretrained else fingerprint(keys, "at random")

    def key(self) -> str:
        llm = self.llm and (self.llm.weights_key, self.llm.text_key)
        return fingerprint(self.encoders_key(), llm, self.adapter and digest_files(self.adapter))

    def _vocabulary(self, files: ModelFiles) -> inputs.Vocabulary:
        if files.text_key not in _vocabularies:
            own = files is self.text
            tokenizer = inputs.load_tokenizer(files, self.model.trust_remote_code and not own, own)
            _vocabularies[files.text_key] = inputs.Vocabulary(tokenizer)
        return _vocabularies[files.text_key]

    @property
    def writer(self) -> inputs.Writer:
        own, llm = self._vocabulary(self.text), self._vocabulary(self.llm) if self.llm else None
        return inputs.Writer(own, llm, self.config["queries"], self.config["max_text_tokens"])

    def blank(self) -> dict[str, np.ndarray]:
        """The encoders' inputs for one page with one patch and no words."""
        size = self.config["vision"]["patch_size"] if self.config["vision"] else 1
        items = np.array([[0, inputs.BOUNDARY, 0, 0]] * 2)
        return {"patches": np.zeros((1, 3 * size * size), np.uint8), "cells": inputs.cells(1, 1), "items": items}
