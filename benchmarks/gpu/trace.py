"""Runs GPU code on the meta device, and records its memory, its FLOPs and the places where the host would wait.

Meta tensors have no values, but models read some back, such as an image's grid. So whatever follows from the inputs
alone, without any weight, is computed on the CPU as well. It cannot see inside a kernel, or the allocator's waste.
"""

import functools
import gc
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from benchmarks.gpu.speed import Clock
from raytune_vlm.models import attention

aten, DEVICE = torch.ops.aten, torch.device("meta")
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_TOKEN = 300  # read back in place of a value that depends on weights; as a token it ends no answer
_SMALL = 1 << 20


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for one in value for tensor in _tensors(one)]
    return [value] if isinstance(value, torch.Tensor) else []


def _mapped(change: Callable[[Any], Any], value: Any, kind: type = torch.Tensor) -> Any:
    if isinstance(value, kind):
        return change(value)
    return tuple(_mapped(change, one, kind) for one in value) if isinstance(value, list | tuple) else value


class _Shape:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.empty = functools.partial(torch.empty_strided, tensor.shape, tensor.stride(), dtype=tensor.dtype)


def _key(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


class Trace(TorchDispatchMode):
    """Stands for one card. An operator that mixes devices, or a product that mixes dtypes, raises as CUDA's would."""

    def __init__(self) -> None:
        super().__init__()
        self.live = 0  # bytes
        self._held: set[int] = set()
        self._values: dict[int, torch.Tensor] = {}  # of a storage, as bytes
        self._pinned: weakref.WeakSet[Any] = weakref.WeakSet()
        self._results: dict[Any, Any] = {}  # meta kernels are slow, and every layer repeats the first one's
        self.reset()

    def reset(self) -> None:
        self.peak = self.live
        self.flops: Counter[torch.dtype] = Counter()
        self.waits: Counter[str] = Counter()  # by the line of code

    def pin(self, tensor: torch.Tensor) -> torch.Tensor:
        self._pinned.add(tensor.untyped_storage())
        return tensor

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled() and op._can_decompose() and op is not aten._fused_rms_norm.default:
            with self:
                return op.decompose(*args, **kwargs)
        inputs = _tensors([args, *kwargs.values()])
        here = [one for one in inputs if one.is_meta]
        if op.is_view or not (here or kwargs.get("device") == DEVICE):
            return op(*args, **kwargs)
        if op is aten._to_copy.default and kwargs.get("device", args[0].device) != args[0].device:
            target = torch.empty_like(args[0], dtype=kwargs.get("dtype"), device=kwargs["device"])
            return self._move(target, args[0], kwargs.get("non_blocking", False))
        if op is aten.copy_.default and len(here) == 1 and args[1].ndim + args[1].is_meta:
            return self._move(*args)
        indices = _tensors(args[1]) if op.overloadpacket in _INDEXING else []
        if any(_key(one) not in self._held if one.is_meta else one.ndim for one in inputs):
            if not indices and len(here) < len(inputs):
                raise RuntimeError(f"{op} was given tensors of two devices")
            self._wait()  # for the upload of an index, or of a Python list
        if any(one.dtype == torch.bool for one in indices):
            self._wait()
            masks = _mapped(lambda one: self._known(one) if one.dtype == torch.bool else one, args[1])
            result = args[0] if op._schema.is_mutable else op(args[0], masks, *args[2:], **kwargs)
        elif not indices and {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*op.tags}:
            if kwargs.get("output_size") is None:
                self._wait()
            if op is aten._local_scalar_dense.default:
                return self._read(args[0]).item()
            result = _mapped(lambda one: one.to(DEVICE), op(*_mapped(self._known, args), **kwargs))
        else:
            result = self._run(op, args, kwargs, inputs)
        self.hold(result)
        self._follow(op, args, kwargs, here, result)
        self._count(op, args, kwargs, result)
        return result

    def _run(self, op: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor]) -> Any:
        described = _mapped(lambda one: (one.shape, one.stride(), one.dtype), [args, *kwargs.values()])
        if (key := (op, described, *map(type, args), *kwargs)) in self._results:
            known = self._results[key]
            return args[0] if known is None else _mapped(lambda one: one.empty(device=DEVICE), known, _Shape)
        result = op(*args, **kwargs)
        if args and result is args[0] and torch.Tag.inplace_view not in op.tags:
            self._results[key] = None
        elif not op._schema.is_mutable and not {*map(_key, inputs)} & {*map(_key, _tensors(result))}:
            self._results[key] = _mapped(_Shape, result)
        return result

    def hold(self, result: Any) -> None:
        for tensor in _tensors(result):
            if tensor.is_meta and (key := _key(tensor)) not in self._held:
                self._held.add(key)
                self.live += (size := tensor.untyped_storage().nbytes())
                weakref.finalize(tensor.untyped_storage(), self._free, key, size)
        self.peak = max(self.peak, self.live)

    def _free(self, key: int, size: int) -> None:
        self.live -= size
        self._held.discard(key)
        self._values.pop(key, None)

    def _wait(self) -> None:
        frames = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)
        frame = next(one for one in frames if one.filename != __file__ and "/torch/" not in one.filename)
        self.waits[f"{frame.filename.rpartition('/')[2]}:{frame.lineno}"] += 1

    def _move(self, target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
        if source.numel() and not (non_blocking and source.untyped_storage() in self._pinned):
            self._wait()
        if not target.is_meta:
            return target.copy_(self._read(source))
        self.hold(target)
        self._keep(target, source)
        return target

    def _known(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor
        if (values := self._values.get(_key(tensor))) is None:
            raise RuntimeError("a shape depends on the weights' values, so the host would wait for it")
        return values.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _read(self, tensor: torch.Tensor) -> torch.Tensor:
        return (
            self._known(tensor) if _key(tensor) in self._values else torch.full(tensor.shape, _TOKEN).to(tensor.dtype)
        )

    def _keep(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        if tensor.is_meta and _key(tensor) not in self._values:
            with torch.inference_mode(False):
                self._values[_key(tensor)] = torch.empty(tensor.untyped_storage().nbytes(), dtype=torch.uint8)
        self._known(tensor).copy_(values)

    def _follow(self, op: Any, args: Any, kwargs: Any, here: list[torch.Tensor], result: Any) -> None:
        """Compute the result's values too, where those of the inputs are known."""
        outputs, name = _tensors(result), op.__name__
        new = not here or name.startswith("new_") or "_like" in name
        large = new and any(one.is_floating_point() and (one.numel() > _SMALL or "empty" in name) for one in outputs)
        unknown = not new and any(_key(one) not in self._values for one in here)
        if large or unknown or torch.Tag.nondeterministic_seeded in op.tags:
            for one in outputs if op._schema.is_mutable else ():
                self._values.pop(_key(one), None)
            return
        stand_in = (lambda one: torch.empty_like(one, device="cpu")) if new else self._known
        options = {key: "cpu" if key == "device" else _mapped(stand_in, value) for key, value in kwargs.items()}
        for output, values in zip(outputs, _tensors(op(*_mapped(stand_in, args), **options)), strict=True):
            if _key(output) not in self._values:
                self._keep(output, values)

    def _count(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Matrix products, convolutions and attention. Attention counts only the pairs that a causal kernel visits."""
        packet, name = aten.addmm if op.overloadpacket is aten.addmm_ else op.overloadpacket, op.__name__
        if "attention" in name or "attn" in name:
            named = dict(zip((one.name for one in op._schema.arguments), args, strict=False)) | kwargs
            operands = [named["query"], named["key"], named["value"], *_tensors(named.get("attn_bias"))]
            flops = self._attention(named) * (10 if "backward" in name else 4)
        elif packet is aten._grouped_mm:
            operands = args[:2]
            flops = 2 * args[0].numel() * args[1].shape[-1]
        elif packet in (aten.mm, aten.addmm, aten.bmm):  # as the registry counts them, but sooner
            operands, flops = args, 2 * result.numel() * args[-1].shape[-2]
        elif packet in flop_registry:
            operands, flops = _tensors(args), flop_registry[packet](*args, **kwargs, out_val=result)
        else:
            return
        if len({one.dtype for one in operands}) > 1:
            raise RuntimeError(f"{op} was given {[one.dtype for one in operands]}")
        self.flops[operands[0].dtype] += flops

    def _attention(self, named: dict[str, Any]) -> int:
        """Pairs of a query and a key, times their width over all heads."""
        query, bounds = named["query"], [named.get(f"cu_seq_{side}", named.get(f"cum_seq_{side}")) for side in "qk"]
        if query.ndim == 3:  # [tokens, heads, dim], in sequences of their own lengths
            queries, keys = (self._known(one).diff().long() for one in bounds)
        else:
            queries, keys = (torch.tensor([named[side].shape[2]] * len(query)) for side in ("query", "key"))
        pairs = queries * keys - queries * (queries - 1) // 2 * bool(named.get("is_causal"))
        return int(pairs.sum()) * query.shape[1] * query.shape[-1]


_math_attention = F.scaled_dot_product_attention


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **more: Any,
) -> torch.Tensor:
    """The kernel that CUDA chooses on an Ampere card. The meta device would always build the whole matrix."""
    scale, fused = more.get("scale"), query.is_meta and query.ndim == 4
    if fused and attn_mask is None and query.dtype != torch.float32:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if not fused or query.shape[1] != key.shape[1]:
        return _math_attention(query, key, value, attn_mask, dropout_p, is_causal, **more)
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
        attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
    efficient = aten._scaled_dot_product_efficient_attention
    return efficient(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


class _FusedNorm(torch.autograd.Function):
    """What CUDA's kernel allocates and keeps. The meta device would take the norm apart, and keep fp32 pieces."""

    @staticmethod
    def forward(ctx: Any, x: Any, shape: Any, weight: Any, eps: Any) -> torch.Tensor:
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return x * (1 if weight is None else weight)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        x, weight, _ = ctx.saved_tensors
        return grad * x, None, torch.empty_like(weight) if ctx.needs_input_grad[2] else None, None


def _from_python(make: Callable[..., torch.Tensor], data: Any, device: Any = None, **options: Any) -> torch.Tensor:
    """On the meta device these would drop their values."""
    if isinstance(data, torch.Tensor):
        return make(data, device=device, **options)
    values = make(_mapped(lambda one: one.item() if one.is_meta else one, data), device="cpu", **options)
    return values.to(device or torch.empty(0).device)


@contextmanager
def traced(card: float = 85e9) -> Iterator[Trace]:
    """Within it, models load onto `DEVICE` without reading weights, and run as on a `card` of so many bytes."""
    trace, norm = Trace(), F.rms_norm
    with DEVICE:  # it lists the functions that it affects once, and must not find ours among them
        torch.empty(0)

    def rms_norm(x: Any, shape: Any, weight: Any = None, eps: Any = None) -> torch.Tensor:
        fused = x.is_meta and (weight is None or weight.dtype == x.dtype)
        return (_FusedNorm.apply if fused else norm)(x, shape, weight, eps)

    def without_weights(loader: Any, folder: str, *, dtype: Any, attn_implementation: Any = None, **_: Any) -> Any:
        config = transformers.AutoConfig.from_pretrained(folder)
        with DEVICE:
            model = loader.from_config(config, dtype=dtype, attn_implementation=attn_implementation)
        trace.hold(list(model.buffers()))
        return model.eval()

    replaced = [
        (F, "scaled_dot_product_attention", _attention),
        (F, "rms_norm", rms_norm),
        (torch.Tensor, "pin_memory", lambda tensor: trace.pin(tensor)),
        (torch, "autocast", lambda *_, **__: nullcontext()),  # only ever switched off, and the meta device has none
        *((torch, name, functools.partial(_from_python, getattr(torch, name))) for name in ("tensor", "as_tensor")),
        (transformers.AutoModelForCausalLM, "from_pretrained", classmethod(without_weights)),
        (transformers.AutoModelForImageTextToText, "from_pretrained", classmethod(without_weights)),
        (torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=int(card))),
        (attention, "flash_runs", lambda device, dtype, *_: dtype != torch.float32),
    ]
    with ExitStack() as stack:
        for owner, name, value in replaced:
            stack.enter_context(patch.object(owner, name, value))
        yield stack.enter_context(trace)


class FlopCounter(Clock):
    """Measures a trace as a clock would a GPU."""

    tries, micro_batches = 1, (2,)  # a sample's FLOPs are always the same

    def __init__(self, trace: Trace) -> None:
        super().__init__(DEVICE, "bf16")
        self.trace = trace

    def cost(self, action: Callable[[], Any]) -> float:
        before = self.trace.flops.total()
        action()
        return self.trace.flops.total() - before

    def peak_gb(self) -> float:
        peak = self.trace.peak / 1e9
        gc.collect()
        self.trace.reset()
        return peak
