"""Faster ways to compute the same layers. None of them changes a parameter or its name."""

import functools
import platform
import weakref
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from transformers.activations import GELUTanh, SiLUActivation

from raytune_vlm.errors import UserError
from raytune_vlm.models.tensors import is_thin, thin_linear


class _LoraProduct(torch.autograd.Function):
    """x Wᵀ + s (x Aᵀ) Bᵀ with the update accumulated in place, in both directions."""

    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, a: Any, b: Any, scale: float) -> torch.Tensor:
        rows = x.reshape(-1, x.shape[-1])
        low = rows @ a.T  # [tokens, rank]
        output = (thin_linear if is_thin(x) else torch.nn.functional.linear)(x, weight, bias)
        output.view(len(rows), len(weight)).addmm_(low, b.T, alpha=scale)
        ctx.save_for_backward(rows, weight, a, b, low)
        ctx.scale, ctx.shape = scale, x.shape
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        rows, weight, a, b, low = ctx.saved_tensors
        grad = grad.reshape(-1, grad.shape[-1])
        low_grad = (grad @ b).mul_(ctx.scale)
        x_grad = (grad @ weight).addmm_(low_grad, a).view(ctx.shape) if ctx.needs_input_grad[0] else None
        return x_grad, None, None, low_grad.T @ rows, (low.T @ grad).mul_(ctx.scale).T.contiguous(), None


def lone_adapter(layer: Any) -> str | None:
    """The name of a PEFT layer's adapter, if it is plain LoRA without dropout, switched on, and the only active one."""
    name, *others = [name for name in layer.active_adapters if name in layer.lora_A] or [None]
    simple = name and name not in layer.lora_variant and type(layer.lora_dropout[name]) is torch.nn.Identity
    return None if not simple or others or layer.disable_adapters or layer.merged or layer.lora_bias[name] else name


def _fused_forward(layer: Any, x: torch.Tensor, **options: Any) -> torch.Tensor:
    if options or not (name := lone_adapter(layer)):
        return LoraLinear.forward(layer, x, **options)
    base, a, b = layer.base_layer, layer.lora_A[name].weight, layer.lora_B[name].weight
    return _LoraProduct.apply(x, base.weight, base.bias, a, b, layer.scaling[name])


def fuse_lora(model: Any) -> None:
    """For LoRA on unquantised linears whose weights are whole, so not under ZeRO-3."""
    for layer in model.modules():
        if type(layer) is LoraLinear and type(layer.base_layer) is torch.nn.Linear:
            layer.forward = functools.partial(_fused_forward, layer)


def norm_scale(x: torch.Tensor, eps: float) -> torch.Tensor:
    """What RMSNorm multiplies each token by."""
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()


def norm_grad(grad: torch.Tensor, x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """From the gradient of `x * scale` to that of `x`, in place."""
    along = torch.linalg.vecdot(grad, x)[..., None].mul_(scale.square()).div_(-x.shape[-1])
    return grad.addcmul_(x, along).mul_(scale)


class _FrozenNorm(torch.autograd.Function):
    """RMSNorm with a frozen fp32 weight, for the CPU, where PyTorch has no fused kernel."""

    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, eps: float) -> torch.Tensor:
        ctx.save_for_backward(x, weight, scale := norm_scale(x, eps))
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        x, weight, scale = ctx.saved_tensors
        return norm_grad(grad * weight, x, scale), None, None


def _adds_one(norm: Any) -> bool:
    """Gemma 3's and Qwen3.5's norms scale by one plus their weight, in fp32."""
    return not hasattr(norm, "variance_epsilon")


def _norm(module: Any, x: torch.Tensor) -> torch.Tensor:
    weight, adds_one = module.weight, _adds_one(module)
    eps = module.eps if adds_one else module.variance_epsilon
    if x.device.type == "cpu" and x.dtype == torch.float32 and not weight.requires_grad:
        return _FrozenNorm.apply(x, weight + 1 if adds_one else weight, eps)
    if adds_one:  # half precision would round the sum, so the two terms are applied apart
        unit = torch.nn.functional.rms_norm(x, x.shape[-1:], None, eps)
        return torch.addcmul(unit, unit, weight)
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, eps)


def _norms(layer: Any) -> list[Any]:
    return [module for name, module in layer.named_children() if name.endswith("layernorm")]


class _Gate(torch.autograd.Function):
    """silu(gate) * up, in place and without keeping silu(gate): these are a layer's widest tensors."""

    @staticmethod
    def forward(ctx: Any, gate: Any, up: Any) -> torch.Tensor:
        ctx.save_for_backward(gate, up)
        return torch.nn.functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        gate, up = ctx.saved_tensors
        through = grad * up
        torch.ops.aten.silu_backward.grad_input(through, gate, grad_input=through)
        return through, torch.nn.functional.silu(gate).mul_(grad)


def _gated(module: Any, gate: Any, x: torch.Tensor) -> torch.Tensor:
    return module.down_proj(gate.apply(module.gate_proj(x), module.up_proj(x)))


def fuse_decoder(decoder: Any, norm: Any = _norm, gate: Any = _Gate) -> None:
    """Phi-3 computes the gate and its input in one product, and Gemma's gate is a GELU: their MLPs stay as they are."""
    for layer in decoder.layers:
        if hasattr(layer.mlp, "gate_proj") and isinstance(layer.mlp.act_fn, SiLUActivation | torch.nn.SiLU):
            layer.mlp.forward = functools.partial(_gated, layer.mlp, gate)
        for module in _norms(layer):
            module.forward = functools.partial(norm, module)
    for name, module in decoder.layers.named_modules():
        if name.endswith((".q_norm", ".k_norm")):
            module.forward = functools.partial(_norm, module)


_packed: weakref.WeakValueDictionary[Any, torch.Tensor] = weakref.WeakValueDictionary()


def _reordered(weight: torch.Tensor) -> torch.Tensor:
    """Models that share a weight share this copy of it too."""
    if (found := _packed.get(key := (weight.data_ptr(), weight.shape))) is None:
        found = _packed[key] = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 1024)
        found.original = weight.detach()  # so that no other tensor gets its address
    return found


def pack_frozen_tower(tower: Any) -> None:
    """For an fp32 tower on the CPU that no gradient passes through: oneDNN, with bias and GELU inside the product."""
    if not torch.backends.mkldnn.is_available() or platform.machine() not in ("x86_64", "AMD64"):
        return

    def pack(linear: Any, after: str = "none", algorithm: str = "") -> None:
        weight = functools.cache(lambda: _reordered(linear.weight))
        linear.forward = lambda x: torch.ops.mkldnn._linear_pointwise(x, weight(), linear.bias, after, [], algorithm)

    for module in tower.modules():
        if type(module) is torch.nn.Linear:
            pack(module)
    for module in list(tower.modules()):
        if type(getattr(module, "activation_fn", None)) is GELUTanh:
            pack(module.fc1, "gelu", "tanh")
            module.activation_fn = torch.nn.Identity()


class OnlyAtLabels:
    """Runs a per-token module at chosen places only. The last MLP's output matters nowhere else."""

    def __init__(self, module: Any) -> None:
        self.places: torch.Tensor | None = None
        self._forward = module.forward
        module.forward = self

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self.places is None:
            return self._forward(x)
        rows = x.flatten(0, 1)
        output = self._forward(rows.index_select(0, self.places)[None])[0]
        return torch.zeros_like(rows).index_copy_(0, self.places, output).view_as(x)


def use_liger(decoder: Any) -> None:
    try:
        from liger_kernel.ops.rms_norm import LigerRMSNormFunction
        from liger_kernel.ops.swiglu import LigerSiLUMulFunction
    except ImportError:
        raise UserError("fast.liger needs the extra: pip install '.[liger]'") from None

    def norm(module: Any, x: torch.Tensor) -> torch.Tensor:
        kind = (module.eps, 1.0, "gemma") if _adds_one(module) else (module.variance_epsilon, 0.0, "llama")
        return LigerRMSNormFunction.apply(x, module.weight, *kind, False)

    fuse_decoder(decoder, norm, LigerSiLUMulFunction)


def compile_layers(decoder: Any) -> None:
    """Attention is left out: its layout changes with every pack. The last MLP runs only at labels."""
    for layer in decoder.layers:
        for module in _norms(layer):
            module.compile(dynamic=True)
    for layer in decoder.layers[:-1]:
        layer.mlp.compile(dynamic=True)
