"""Keeps the programs of earlier releases working: modules import from where they were, and tasks keep their names."""

import importlib
import inspect
import sys
from collections.abc import Callable
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_REGROUPED = {  # a package, and the modules that it gave to each other one
    "jobs": {"jobs.verbs": "demo export kuberay preview train tune", "jobs.prepare": "estimates", "jobs.run": "answer"}
    | {"jobs.ray": "mailbox reaper runtime scoring trainer worker"},
    "tasks": {"models": "exporting footprint"},
    "tasks.chat": {"lm": "collate conversation encoder export generate template tokens"},
    "tasks.graph": {
        "tasks.graph.readers": "edge_list fields folders formats molecules ogb_sets pyg records sets splits sql tu",
        "tasks.graph.tokenising": "decoding kernels pretraining tokens vocabulary walks",
        "tasks.graph.cache": "large rows store",
        "tasks.graph.fit": "fitting survey",
        "tasks.graph.modeling": "model network start",
        "tasks.graph.pages": "display drawing",
    },
}
_MOVED = {  # a module, and those in which its names are now
    **{f"{old}.{n}": f"{new}.{n}" for old, to in _REGROUPED.items() for new in to for n in to[new].split()},
    "jobs.evaluate": "jobs.verbs.evaluate jobs.verbs.predict jobs.run.saved",
    "jobs.prepare": "jobs.verbs.check jobs.prepare.splits",
    "jobs.sweep": "jobs.sweep.trials",
    "tasks.chat.scores": "tasks.text_scores",
    "tasks.chat.screens": "tasks.chat.demo",
    "tasks.document.contrast": "tasks.document.model",
    "tasks.document.encoder": "tasks.document.model",
    "tasks.graph.export": "tasks.graph.modeling.model",
    "training.lease": "training.folder",
    "training.norms": "training.engine",
}
_TASK_NAMES = {"merit": "sort_key", "doubts": "warnings", "scores_plain": "scores_non_ema"}


def forward(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module whose names have moved."""

    def find(name: str) -> Any:
        for home in _MOVED[module.removeprefix("raytune_vlm.")].split() if not name.startswith("__") else ():
            if hasattr(found := importlib.import_module(f"raytune_vlm.{home}"), name):
                return getattr(found, name)
        raise AttributeError(f"module '{module}' has no attribute '{name}'")

    return find


class _Finder(Loader):
    """Asked last, so only for a module that has no file."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        package, _dot, inner = name.partition(".")
        return ModuleSpec(name, self) if package == "raytune_vlm" and inner in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        home = importlib.import_module(f"raytune_vlm.{_MOVED[module.__name__.partition('.')[2]].split()[0]}")
        vars(module).update({k: v for k, v in vars(home).items() if k == "__all__" or not k.startswith("__")})
        vars(module)["__getattr__"] = forward(module.__name__)


def install() -> None:
    sys.meta_path.append(_Finder())


class FormerTaskNames:
    """A task may define, set and call either name."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for names in _TASK_NAMES.items():
            nearest = next(vars(base)[name] for base in cls.__mro__ for name in names if name in vars(base))
            for name in (name for name in names if inspect.getattr_static(cls, name, None) is not nearest):
                setattr(cls, name, nearest)

    def __setattr__(self, name: str, value: Any) -> None:
        for one in {name, _TASK_NAMES.get(name, name)}:
            super().__setattr__(one, value)
