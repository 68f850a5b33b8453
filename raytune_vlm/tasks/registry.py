"""Finds a task by name or import path."""

from raytune_vlm.errors import UserError
from raytune_vlm.settings import plug_in
from raytune_vlm.tasks.protocol import Task

TASKS = {
    "chat": "raytune_vlm.tasks.chat.task:ChatTask",
    "gui": "raytune_vlm.tasks.gui.task:GuiTask",
    "graph": "raytune_vlm.tasks.graph.task:GraphTask",
    "document": "raytune_vlm.tasks.document.task:DocumentTask",
}


def find_task(name: str) -> type[Task]:
    found = plug_in(name, TASKS, "task")
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise UserError(f"task: '{name}' is not a subclass of raytune_vlm.tasks.protocol.Task")
    return found
