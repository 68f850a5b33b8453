"""How ranks agree on small things. They talk over gloo, so that a GPU never has to wait for it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from raytune_vlm.errors import RunError, UserError

T = TypeVar("T")


class Peers:
    def __init__(self) -> None:
        self.rank: int = dist.get_rank()
        self.world: int = dist.get_world_size()
        self._group = dist.new_group(backend="gloo") if self.world > 1 else None

    def table(self, values: Sequence[float]) -> torch.Tensor:
        """[ranks, values]: what each rank said."""
        table = torch.zeros(self.world, len(values), dtype=torch.float64)
        table[self.rank] = torch.tensor(values, dtype=torch.float64)
        if self._group:
            dist.all_reduce(table, group=self._group)
        return table

    def any(self, value: bool) -> bool:
        return bool(self.table([value]).any())

    def gather(self, value: T) -> list[T]:
        values = [value] * self.world
        if self._group:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def on_first(self, action: Callable[[], T], doing: str) -> T:
        """Have rank 0 do something for all. If it fails, every rank raises, so that none is left waiting."""
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = action()
            except OSError as error:
                outcome = RunError(f"{doing} failed: {error}")
            except (RunError, UserError) as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome
