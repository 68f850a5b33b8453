"""Weights and optimizer state by parameter name, whole, whatever the ZeRO stage and worker count.

Reading and setting are collective: every rank makes the same calls in the same order.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed import utils

_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class State:
    def __init__(self, engine: Any, optimizer: Any, zero: int, ema: float | None) -> None:
        self._engine, self._optimizer, self._zero, self._decay = engine, optimizer, zero, ema
        self._parameters = {name: p for name, p in engine.module.named_parameters() if p.requires_grad}
        self._masters: dict[Any, Any] = {}  # at stage 0, the fp32 copy of each half-precision parameter
        if zero == 0 and hasattr(engine.optimizer, "fp32_groups"):
            for halves, masters in zip(engine.optimizer.fp16_groups, engine.optimizer.fp32_groups, strict=True):
                self._masters.update(zip(halves, masters, strict=True))
        if ema:
            optimizer.register_step_post_hook(self._average)

    def _average(self, optimizer: Any, *_: Any) -> None:
        """The average lives in the optimizer's state, so it is sharded, offloaded and saved with the rest."""
        for group in optimizer.param_groups:
            for master in group["params"]:
                state = optimizer.state[master]
                if "ema" not in state:
                    state["ema"] = master.detach().clone()
                step = int(state["step"])  # a short run must not end near its starting weights
                state["ema"].lerp_(master.detach(), 1 - min(self._decay or 0, step / (9 + step)))

    def _keys(self, parameter: Any) -> list[str]:
        if self._zero:
            return ["exp_avg", "exp_avg_sq", *(["ema"] if self._decay else [])]
        state = self._optimizer.state[self._masters.get(parameter, parameter)]
        return sorted(key for key, value in state.items() if torch.is_tensor(value) and key != "step")

    def _get(self, parameter: Any, key: str) -> torch.Tensor:
        if self._zero and key == "weight":
            value = utils.safe_get_full_fp32_param(parameter)
        elif self._zero:
            value = utils.safe_get_full_optimizer_state(parameter, key)
        else:
            master = self._masters.get(parameter, parameter)
            value = master if key == "weight" else self._optimizer.state[master][key]
        return value.detach().to("cpu", copy=True).contiguous()

    @torch.no_grad()
    def set(self, name: str, key: str, value: torch.Tensor) -> None:
        parameter = self._parameters[name]
        if not self._zero:
            master = self._masters.get(parameter, parameter)
            (master if key == "weight" else self._optimizer.state[master][key]).copy_(value)
        else:
            whole = value.flatten()
            if self._zero == 3:  # its setter takes equal slices
                whole = torch.nn.functional.pad(whole, (0, -len(whole) % torch.distributed.get_world_size()))
                self._set_slice(parameter, key, whole)
            elif key == "weight":
                utils.safe_set_full_fp32_param(parameter, whole)
            else:
                utils.safe_set_full_optimizer_state(parameter, whole, key)
        if key == "weight":  # and the working copy
            with self._whole(parameter):
                parameter.data.copy_(value)

    def _whole(self, parameter: Any) -> Any:
        return deepspeed.zero.GatheredParameters([parameter], modifier_rank=0, enabled=self._zero == 3)

    def _set_slice(self, parameter: Any, key: str, padded: torch.Tensor) -> None:
        own = padded.chunk(torch.distributed.get_world_size())[torch.distributed.get_rank()]
        if key == "weight":
            utils.safe_set_local_fp32_param(parameter, own)
        else:
            utils.safe_set_local_optimizer_state(parameter, own, key)

    def tensors(self) -> Iterator[tuple[str, str, torch.Tensor]]:
        """Name, kind and value of everything a checkpoint holds, one tensor at a time."""
        for name, parameter in self._parameters.items():
            for key in ("weight", *self._keys(parameter)):
                yield name, key, self._get(parameter, key)

    def weights(self, key: str = "weight", keep: bool = True) -> dict[str, torch.Tensor]:
        """Every rank must take part, but one that has no use for a whole model need not `keep` it."""
        gathered = ((name, self._get(parameter, key)) for name, parameter in self._parameters.items())
        return {name: value for name, value in gathered if keep}

    def set_weights(self, weights: Mapping[str, torch.Tensor], key: str = "weight") -> None:
        for name, value in weights.items():
            self.set(name, key, value)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """The moving average in place of the weights, if there is one."""
        current = self.weights() if self._decay else {}
        self.set_weights(self.weights("ema") if self._decay else {})
        yield
        self.set_weights(current)

    @contextmanager
    def borrowing(self, weights: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """Other weights for passes without gradients. Only the working copies change."""
        current = self._exchange(weights)
        yield
        self._exchange(current)

    def _exchange(self, weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        taken = {}
        for name, parameter in self._parameters.items():
            with self._whole(parameter):
                taken[name] = parameter.data.to("cpu", copy=True)
                parameter.data.copy_(weights[name])
        return taken

    def _scaler(self) -> Any:
        wrapper = self._engine.optimizer
        return getattr(wrapper, "loss_scaler", None) or wrapper.loss_scale_config

    def counters(self) -> dict[str, Any]:
        counters: dict[str, Any] = {"updates": int(next(iter(self._optimizer.state.values()))["step"])}
        if self._engine.fp16_enabled():
            counters["loss_scale"] = {name: getattr(self._scaler(), name, None) for name in _SCALER_FIELDS}
        return counters

    def set_counters(self, counters: Mapping[str, Any]) -> None:
        for state in self._optimizer.state.values():
            if torch.is_tensor(state.get("step")):
                state["step"].fill_(counters["updates"])
            else:
                state["step"] = counters["updates"]
        for name, value in counters.get("loss_scale", {}).items() if self._engine.fp16_enabled() else ():
            setattr(self._scaler(), name, value)

    def start(self, weights: Mapping[str, torch.Tensor]) -> None:
        """Forget the priming step, and begin from these weights."""
        if self._zero in (1, 2):  # these link state to parameters after the first group's step, missing the others
            self._engine.optimizer._hp_optimizer_states_linked = False
            self._engine.optimizer._lazy_init_hp_params_optimizer_state()
        self.set_counters({"updates": 0})
        self.set_weights(weights)
        self.set_weights(weights if self._decay else {}, "ema")
