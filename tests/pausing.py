"""The chat task, with a worker that waits wherever a test has put a file, so that it can be killed exactly there."""

import os
import re
import time
from pathlib import Path

from raytune_vlm import storage
from raytune_vlm.lm.settings import ChatOptions
from raytune_vlm.tasks.chat.task import ChatTask
from raytune_vlm.training.journal import Journal

NAME = "tests.pausing:PausingChat"


class PausingOptions(ChatOptions):
    pauses: str


class PausingChat(ChatTask):
    Options = PausingOptions

    def changes_the_model(self):
        return False

    def build(self, placement):
        write, add = storage.write, Journal.add

        def write_later(uri, content):  # the tensors are written, and the manifest is not
            if found := re.search(r"step-0*(\d+)/manifest.json", uri):
                self._pause(f"save-{found[1]}")
            write(uri, content)

        storage.write = write_later
        Journal.add = lambda journal, line: add(journal, line) or self._pause(f"step-{line['step']}")
        return super().build(placement)

    def _pause(self, name):
        if (asked := Path(self.options.pauses, name)).exists():
            asked.write_text(str(os.getpid()))
            waiting = asked.rename(asked.with_suffix(".waiting"))
            while waiting.exists():
                time.sleep(0.05)


class Pauses:
    def __init__(self, folder, *names):
        self.folder = folder / "pauses"
        self.folder.mkdir()
        self.overrides = f"task={NAME}", f"chat.pauses={self.folder}"
        for name in names:
            (self.folder / name).touch()

    def reached(self, name, process, timeout=180):
        """The worker's process id, once it waits there."""
        file, deadline = self.folder / f"{name}.waiting", time.monotonic() + timeout
        while not file.exists():
            assert process.poll() is None, process.communicate()[0]
            assert time.monotonic() < deadline, f"the run never reached {name}"
            time.sleep(0.05)
        return int(file.read_text())

    def release(self, name):
        (self.folder / f"{name}.waiting").unlink()
