"""A Llama or Qwen2 layer with frozen weights and LoRA, as one autograd node on each side of its attention.

For fp32 on a CPU, where the passes over memory and the Python between a layer's products cost as much as they do.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from raytune_vlm.models import attention
from raytune_vlm.models.kernels import OnlyAtLabels, lone_adapter, norm_grad, norm_scale
from raytune_vlm.models.tensors import is_thin, thin_linear

_LAYERS = ("LlamaDecoderLayer", "Qwen2DecoderLayer")


class _Linear(NamedTuple):
    """x Wᵀ + bias + scale (x Aᵀ) Bᵀ. Without an adapter, A and B have rank 0."""

    weight: Tensor
    bias: Tensor | None
    a: Tensor
    b: Tensor
    scale: float


def _linear(module: Any) -> _Linear | None:
    """None for any other kind, or state, of module."""
    base = getattr(module, "base_layer", module)
    if type(base) is not torch.nn.Linear or (weight := base.weight).requires_grad:
        return None
    if base is module or (module.disable_adapters and not module.merged):
        return _Linear(weight, base.bias, weight[:0], weight[:, :0], 0.0)
    name = lone_adapter(module)
    if name is None:
        return None
    return _Linear(weight, base.bias, module.lora_A[name].weight, module.lora_B[name].weight, module.scaling[name])


class _Products:
    """Linears that share an input, and so one product with all their A's."""

    def __init__(self, *linears: _Linear) -> None:
        self.linears, self.ranks = linears, [len(one.a) for one in linears]
        self.a = torch.cat([one.a for one in linears]) if linears[1:] else linears[0].a

    def forward(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """[tokens, all ranks], which the backward pass needs, and each linear's output."""
        low, product = x @ self.a.T, thin_linear if is_thin(x) else F.linear
        pairs = zip(self.linears, low.split(self.ranks, 1), strict=True)
        return low, [product(x, one.weight, one.bias).addmm_(own, one.b.T, alpha=one.scale) for one, own in pairs]

    def low_grad(self, grads: Sequence[Tensor]) -> Tensor:
        return torch.cat([(grad @ one.b).mul_(one.scale) for one, grad in zip(self.linears, grads, strict=True)], 1)

    def input_grad(self, grads: Sequence[Tensor], low_grad: Tensor) -> Tensor:
        total = low_grad @ self.a
        for one, grad in zip(self.linears, grads, strict=True):
            total.addmm_(grad, one.weight)
        return total

    def adapter_grads(self, grads: Sequence[Tensor], low: Tensor, a_grad: Tensor) -> list[Tensor]:
        """Those of A and of B, for each linear in turn."""
        each = zip(self.linears, grads, low.split(self.ranks, 1), a_grad.split(self.ranks), strict=True)
        return [part for one, grad, own, a in each for part in (a, (own.T @ grad).mul_(one.scale).T.contiguous())]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    """[tokens, heads, dim]. The gradient is rotated back, with a sign of -1."""
    turned, half = x * cos, sin.shape[-1]
    turned[..., :half].addcmul_(x[..., half:], sin, value=-sign)
    turned[..., half:].addcmul_(x[..., :half], sin, value=sign)
    return turned


class _BeforeAttention(torch.autograd.Function):
    """From [tokens, width] to rotated queries and keys, and values, each [tokens, heads, dim]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: Any, linears: Any, cos: Tensor, sin: Tensor, *adapters: Tensor) -> Any:
        ctx.products, ctx.weight = _Products(*linears), norm.weight
        scale = norm_scale(x, norm.variance_epsilon)
        low, outputs = ctx.products.forward((x * scale).mul_(norm.weight))
        q, k, v = (one.unflatten(1, (-1, cos.shape[-1])) for one in outputs)
        ctx.save_for_backward(x, scale, low, cos, sin)
        return _rotated(q, cos, sin, 1), _rotated(k, cos, sin, 1), v

    @staticmethod
    def backward(ctx: Any, q_grad: Tensor, k_grad: Tensor, v_grad: Tensor) -> Any:
        x, scale, low, cos, sin = ctx.saved_tensors
        grads = [one.flatten(1) for one in (_rotated(q_grad, cos, sin, -1), _rotated(k_grad, cos, sin, -1), v_grad)]
        low_grad, x_grad = ctx.products.low_grad(grads), None
        if ctx.needs_input_grad[0]:
            x_grad = norm_grad(ctx.products.input_grad(grads, low_grad).mul_(ctx.weight), x, scale)
        a_grad = ((low_grad * scale).T @ x).mul_(ctx.weight)  # so that the norm's output need not be kept
        return x_grad, None, None, None, None, *ctx.products.adapter_grads(grads, low, a_grad)


class _AfterAttention(torch.autograd.Function):
    """The output projection and the MLP, each with its residual. All are [tokens, width]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, attended: Tensor, norm: Any, linears: Any, *adapters: Tensor) -> Tensor:
        ctx.products = out, wide, down = _Products(linears[0]), _Products(*linears[1:3]), _Products(linears[3])
        ctx.weight = norm.weight
        out_low, (middle,) = out.forward(attended)
        scale = norm_scale(middle.add_(x), norm.variance_epsilon)
        wide_low, (gate, up) = wide.forward((middle * scale).mul_(norm.weight))
        down_low, (output,) = down.forward(F.silu(gate).mul_(up))
        ctx.save_for_backward(attended, middle, scale, gate, up, out_low, wide_low, down_low)
        return output.add_(middle)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        attended, middle, scale, gate, up, out_low, wide_low, down_low = ctx.saved_tensors
        out, wide, down = ctx.products
        low_grad, opened = down.low_grad([grad]), F.silu(gate)
        down_grads = down.adapter_grads([grad], down_low, low_grad.T @ (hidden := opened * up))
        hidden_grad = down.input_grad([grad], low_grad)
        torch.ops.aten.silu_backward.grad_input(torch.mul(hidden_grad, up, out=hidden), gate, grad_input=hidden)
        low_grad = wide.low_grad(grads := [hidden, opened.mul_(hidden_grad)])
        wide_grads = wide.adapter_grads(grads, wide_low, ((low_grad * scale).T @ middle).mul_(ctx.weight))
        middle_grad = norm_grad(wide.input_grad(grads, low_grad).mul_(ctx.weight), middle, scale).add_(grad)
        low_grad = out.low_grad([middle_grad])
        out_grads = out.adapter_grads([middle_grad], out_low, low_grad.T @ attended)
        attended_grad = out.input_grad([middle_grad], low_grad) if ctx.needs_input_grad[1] else None
        return middle_grad, attended_grad, None, None, *out_grads, *wide_grads, *down_grads


def _forward(layer: Any, stock: Any, hidden: Tensor, **options: Any) -> Tensor:
    mixer, mlp, layout, cache = layer.self_attn, layer.mlp, options.get("paths"), options.get("cache")
    modules = mixer.q_proj, mixer.k_proj, mixer.v_proj, mixer.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj
    norms = layer.input_layernorm, layer.post_attention_layernorm
    linears = [one for one in map(_linear, modules) if one]
    if not (layout and layout.attend) or len(linears) < len(modules) or any(one.weight.requires_grad for one in norms):
        return stock(hidden, **options)
    adapters = [part for one in linears for part in (one.a, one.b)]
    x, (cos, sin) = hidden.squeeze(0), (one[0, :, None] for one in options["position_embeddings"])
    before = _BeforeAttention.apply(x, norms[0], linears[:3], cos, sin.chunk(2, -1)[0], *adapters[:6])
    q, k, v = (one.transpose(0, 1)[None] for one in before)
    if cache is not None:
        k, v = cache.update(k, v, mixer.layer_idx)
    window = getattr(mixer, "sliding_window", None)
    attended = attention.over_paths(mixer, q, k, v, None, paths=layout, scaling=mixer.scaling, sliding_window=window)[0]
    sides = x, attended.reshape(len(x), -1)
    if not isinstance(mlp.forward, OnlyAtLabels) or (places := mlp.forward.places) is None:
        return _AfterAttention.apply(*sides, norms[1], linears[3:], *adapters[6:])[None]
    needed = (side.index_select(0, places) for side in sides)
    return x.index_copy(0, places, _AfterAttention.apply(*needed, norms[1], linears[3:], *adapters[6:]))[None]


def fuse_layers(decoder: Any) -> None:
    """Not for gradient checkpointing, which is in the `forward` that this replaces.

    Other layers stay as they are. So does a pass through one that trains in full, is quantised or has dropout.
    """
    config = decoder.config
    for layer in decoder.layers:
        if type(layer).__name__ in _LAYERS and config.hidden_act == "silu" and not config.attention_dropout:
            layer.forward = functools.partial(_forward, layer, layer.forward)
