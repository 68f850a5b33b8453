"""DeepSpeed around a task's model: builds it, and takes optimizer steps."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import deepspeed
import torch

from raytune_vlm.errors import RunError, UserError
from raytune_vlm.models.gpu import use_gpu
from raytune_vlm.tasks.model import Request, TaskModel
from raytune_vlm.tasks.protocol import Batch, Placement, Task
from raytune_vlm.training.layout import Layout, clips_itself
from raytune_vlm.training.peers import Peers
from raytune_vlm.training.settings import TrainSettings
from raytune_vlm.training.state import State

WIDER_PRECISION = "set train.precision to bf16 or, on a GPU without it, to fp32"


class PartNorms:
    """Watches an optimizer whose groups each name their `part`.

    The optimizer sees gradients that are already clipped. Clipping scales all alike, so only the proportions are taken
    from it, and those are the same whether each rank holds a share or a whole copy.
    """

    def __init__(self, optimizer: Any) -> None:
        self._squares: dict[str, Any] = dict.fromkeys((group["part"] for group in optimizer.param_groups), 0.0)
        optimizer.register_step_pre_hook(self._add)

    def _add(self, optimizer: Any, *_: Any) -> None:
        """ZeRO steps one group at a time, with this rank's share of it."""
        for group in optimizer.param_groups:
            if gradients := [parameter.grad for parameter in group["params"] if parameter.grad is not None]:
                self._squares[group["part"]] += torch.nn.utils.get_total_norm(gradients).double().cpu() ** 2

    def take(self, norm: float, peers: Peers) -> dict[str, float]:
        """Each part's norm in the step just taken, given the whole gradient's. All ranks call it after every step."""
        squares = peers.table([float(square) for square in self._squares.values()]).sum(0).tolist()
        self._squares = dict.fromkeys(self._squares, 0.0)
        whole = sum(squares) or 1
        return {part: norm * math.sqrt(square / whole) for part, square in zip(self._squares, squares, strict=True)}


class Engine:
    """Needs an initialised process group, even of one rank."""

    def __init__(
        self, task: Task, train: TrainSettings, layout: Layout, device: torch.device, checkpointing: bool
    ) -> None:
        self.task, self.train, self.layout = task, train, layout
        use_gpu(device)
        # It only speeds up CPU collectives, and compiling it takes a minute. Asking about the others takes a second.
        deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
        os.environ["LOCAL_RANK"] = str(device.index or 0)  # DeepSpeed picks its GPU by this; Ray's need not match
        deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False)
        deepspeed.logger.setLevel(logging.WARNING)
        self.model = self._build(Placement(device, layout.precision, layout.zero == 3, checkpointing))
        self.optimizer = self._make_optimizer()
        self.part_norms = PartNorms(self.optimizer) if train.part_norms else None
        self._norm: Any = None
        if clips_itself(layout.zero, layout.precision):
            self.optimizer.register_step_pre_hook(self._clip)
        self.deepspeed = deepspeed.initialize(model=self.model, optimizer=self.optimizer, config=layout.config)[0]
        self.state = State(self.deepspeed, self.optimizer, layout.zero, train.ema)
        self.deepspeed.train()
        self._prime()

    def _build(self, placement: Placement) -> TaskModel:
        from transformers.integrations import deepspeed as bridge

        # While this object lives, transformers shards weights as it loads them.
        sharding = bridge.HfDeepSpeedConfig(self.layout.config) if placement.sharded else None
        torch.manual_seed(self.train.seed)
        model = self.task.build(placement)
        if sharding:
            bridge.unset_hf_deepspeed_config()
        return model

    def _make_optimizer(self) -> Any:
        apart = self.model.parts if self.train.part_norms else {}
        part_of = {id(parameter): part for part, parameters in apart.items() for parameter in parameters}
        parts: dict[str, list[torch.nn.Parameter]] = {}
        for parameter in self.model.parameters():
            if parameter.requires_grad:
                parts.setdefault(part_of.get(id(parameter), "other"), []).append(parameter)
        groups = [
            {"params": members, "decays": decays, "part": part}
            for part, trainable in parts.items()
            for decays in (True, False)
            if (members := [p for p in trainable if (len(getattr(p, "ds_shape", p.shape)) > 1) == decays])
        ]
        options = {"lr": 0.0, "betas": self.train.betas, "eps": self.train.eps, "weight_decay": 0.0}
        if self.train.optimizer == "adamw_8bit":
            from bitsandbytes.optim import AdamW8bit

            return AdamW8bit(groups, **options)
        if self.train.optimizer == "cpu_adam":
            return deepspeed.ops.adam.DeepSpeedCPUAdam(groups, adamw_mode=True, **options)
        return torch.optim.AdamW(groups, fused=True, **options)

    def _clip(self, *_: Any) -> None:
        self._norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.train.max_grad_norm or torch.inf)

    def _prime(self) -> None:
        """One step that changes nothing. It creates the optimizer's state, and shows which parts get gradients."""
        reached: set[str] = set()
        hooks = [
            parameter.register_hook(lambda _, part=part: reached.add(part))
            for part, parameters in self.model.parts.items()
            for parameter in parameters
        ]
        totals, _ = self.step([self.task.filler()], {}, Request(encode=self.model.encoder_trains), 0.0, self.train)
        for hook in hooks:
            hook.remove()
        if self.layout.precision == "fp16" and (self.skipped or not totals.isfinite().all()):
            raise UserError(f"this model overflows in fp16 before it has trained at all; {WIDER_PRECISION}")
        if missed := self.model.parts.keys() - reached:
            raise RunError(f"the part '{min(missed)}' was asked to train, but no gradient reaches it")
        self.state.start(self.model.initial_weights())

    def step(
        self,
        batches: Sequence[Batch],
        shares: Mapping[str, float],
        request: Request,
        lr: float,
        phase: TrainSettings,
        coefficients: Mapping[str, float] | None = None,
    ) -> tuple[torch.Tensor, Any]:
        """`shares` multiply each term's sum. Returns this rank's part of each term, and the gradient's norm."""
        coefficients = coefficients or self.task.terms
        for group in self.optimizer.param_groups:
            group.update(lr=lr, eps=phase.eps, weight_decay=phase.weight_decay * group["decays"])
        if not self.model.training:
            self.deepspeed.train()
        world = torch.distributed.get_world_size()
        totals = torch.zeros(len(coefficients), device=self.model.placement.device)
        for batch in batches:
            sums, _ = self.deepspeed(batch, request)
            terms = torch.stack([sums[name] * (shares[name] if batch.weights else 0) for name in coefficients])
            loss = sum(term * coefficient for term, coefficient in zip(terms, coefficients.values(), strict=True))
            self.deepspeed.backward(loss * world, scale_wrt_gas=False)  # DeepSpeed averages over ranks
            totals += terms.detach()
        self.deepspeed.step()
        norm = self.deepspeed.get_global_grad_norm() if self._norm is None else self._norm
        if self.layout.zero == 0 and self.layout.precision == "fp16":  # only here is it reported with the loss scale
            norm /= self.deepspeed.optimizer.loss_scale_config.cur_scale
        return totals, norm

    @property
    def skipped(self) -> bool:
        """Whether fp16 overflowed in the last step, so that the loss scale fell and no weight moved."""
        return self.layout.precision == "fp16" and not self.deepspeed.was_step_applied()
