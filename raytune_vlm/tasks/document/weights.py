"""The weights that a Cream starts from: those of public checkpoints or a saved Cream, and new ones for the rest."""

import math
from pickle import UnpicklingError
from typing import Any

import torch
import transformers
from torch.nn.functional import interpolate

from raytune_vlm import storage
from raytune_vlm.data.shards import number
from raytune_vlm.errors import UserError
from raytune_vlm.models.files import ModelFiles
from raytune_vlm.tasks.document.blueprint import Blueprint
from raytune_vlm.tasks.document.modeling_cream import GRID, CreamModel

Weights = dict[str, torch.Tensor]
_POSITIONS = ("aux.positions.weight", "decoder.positions.weight")
_QUIET = 0.1  # new inputs start this much weaker than usual, so that the pretrained text model works from step 1


def _load(kind: Any, files: ModelFiles) -> Any:
    try:
        return kind.from_pretrained(files.folder(weights=True), dtype=torch.float32, weights_only=True)
    except UnpicklingError:
        raise UserError(f"model: {files.name} has pickled weights with more than tensors in them") from None


def _under(prefix: str, module: Any) -> Weights:
    return {f"{prefix}.{name}": tensor for name, tensor in module.state_dict().items()} if module is not None else {}


def _stretched(table: torch.Tensor, length: int) -> torch.Tensor:
    return interpolate(table.T[None], length, mode="linear", align_corners=True)[0].T


def _saved_weights(files: ModelFiles, max_patches: int) -> Weights:
    """With another patch budget, a place on the page has another row and column, so those tables are resampled."""
    weights = _load(CreamModel, files).state_dict()
    old = ((torch.arange(GRID) + 0.5) * math.sqrt(files.config["max_patches"] / max_patches) + 0.5).clamp(1, GRID)
    for name, table in weights.items() if max_patches != files.config["max_patches"] else ():
        if ".cells." in name:
            between = table[old.floor().long()].lerp(table[old.ceil().long()], old.frac()[:, None])
            weights[name] = torch.cat([table[:1], between])
    return weights


def _text_weights(files: ModelFiles) -> Weights:
    bart = _load(transformers.AutoModel, files)
    weights = {"embeddings.weight": bart.decoder.embed_tokens.weight}
    for name, side in (("aux", bart.encoder), ("decoder", bart.decoder)):
        weights[f"{name}.positions.weight"] = side.embed_positions.weight[side.embed_positions.offset :]
        weights |= _under(f"{name}.norm", side.layernorm_embedding) | _under(f"{name}.stack.layers", side.layers)
        weights |= _under(f"{name}.stack.norm", getattr(side, "layer_norm", None))
    return weights


def _resampled(kernel: torch.Tensor, size: int) -> torch.Tensor:
    """[width, channel, size, size]: what the kernel makes of a patch that is first resized to the kernel's own side."""
    own = kernel.shape[-1]
    resize = interpolate(torch.eye(size)[None, None], (size, own), mode="bilinear", antialias=True)[0, 0]
    return resize @ kernel @ resize.T


def _vision_weights(files: ModelFiles, max_patches: int, patch_size: int) -> Weights:
    """The checkpoint's own normalisation goes into the patch map, and its position grid into rows and columns."""
    if files.config["model_type"] == "dinov2":
        vit = _load(transformers.Dinov2Model, files)
        convolution, table = vit.embeddings.patch_embeddings.projection, vit.embeddings.position_embeddings[0]
        first = vit.embeddings.cls_token[0]
        weights = _under("vision.stack.layers", vit.encoder.layer) | _under("vision.stack.norm", vit.layernorm)
    else:
        vit = _load(transformers.CLIPVisionModel, files)
        convolution, table = vit.embeddings.patch_embedding, vit.embeddings.position_embedding.weight
        first = vit.embeddings.class_embedding[None]
        weights = _under("vision.stack.layers", vit.encoder.layers) | _under("vision.stack.norm", vit.post_layernorm)
        weights |= _under("vision.norm", vit.pre_layrnorm)
    processor = storage.read_json(storage.join(files.folder(weights=False), "preprocessor_config.json")) or {}
    mean, deviation = (torch.tensor(processor.get(key, 0.5)) for key in ("image_mean", "image_std"))
    kernel = convolution.weight
    kernel = kernel if kernel.shape[-1] == patch_size else _resampled(kernel, patch_size)
    kernel = kernel.permute(0, 2, 3, 1) / deviation  # [width, y, x, channel]
    bias = (kernel * (0.5 - mean)).sum((1, 2, 3)) + (0 if convolution.bias is None else convolution.bias)
    square = table[1:].unflatten(0, (math.isqrt(len(table) - 1), -1))
    span = min(2 * math.isqrt(max_patches), GRID)  # enough for pages up to four times as long as wide
    index = (torch.arange(GRID + 1) - 1).clamp(0, span - 1)
    return weights | {
        "vision.first.weight": first + table[0],
        "vision.patches.weight": kernel.flatten(1) / 2,
        "vision.cells.rows.weight": _stretched(square.mean(1), span)[index] + bias,
        "vision.cells.columns.weight": _stretched(square.mean(0) - square.mean((0, 1)), span)[index],
    }


def _random(model: CreamModel) -> Weights:
    """The norms and layer scales of a Cream without checkpoints. `_new` draws the rest."""
    scale = (model.config.vision or {}).get("layerscale_value", 1.0)
    vectors = [(name, one) for name, one in model.named_parameters() if one.dim() == 1 and not name.endswith("bias")]
    return {name: torch.full(one.shape, scale if "layer_scale" in name else 1.0) for name, one in vectors}


def _found_weights(plan: Blueprint, model: CreamModel) -> Weights:
    if not plan.pretrained:
        return _random(model)
    max_patches = plan.config["max_patches"]
    weights = _saved_weights(plan.text, max_patches) if plan.saved else _text_weights(plan.text)
    if plan.vision:
        weights |= _vision_weights(plan.vision, max_patches, plan.config["vision"]["patch_size"])
    return weights


def _new(name: str, shape: torch.Size, quiet_aux: bool) -> torch.Tensor:
    """The same in every process, since a part that stays frozen is made again for the cache and for saving."""
    if name.endswith("bias") or name == "queries.weight":
        return torch.zeros(shape)
    if name == "bridge.1.weight":
        return torch.full(shape, _QUIET)
    deviation = 0.02 * (_QUIET if name.startswith("aux.") and quiet_aux else 1)
    return deviation * torch.randn(shape, generator=torch.Generator().manual_seed(number(name)))


def starting_state(plan: Blueprint, model: CreamModel, dtype: torch.dtype) -> Weights:
    """A tensor for each parameter of `model`, which need have no weights of its own."""
    weights, quiet_aux = _found_weights(plan, model), plan.pretrained and plan.config["reading_order"]
    state = {}
    for name, wanted in model.named_parameters():
        tensor = weights[name] if name in weights else _new(name, wanted.shape, quiet_aux)
        if name in _POSITIONS and len(tensor) < len(wanted):
            tensor = _stretched(tensor, len(wanted))
        state[name] = tensor.to(dtype, copy=True).contiguous()
    return state
