"""What the model sees of a stored example on one visit: its prompt, its crop and its tokens."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raytune_vlm.data.images import Picture, as_file, decode
from raytune_vlm.errors import RecordError
from raytune_vlm.lm.tokens import Tokeniser, Tokens
from raytune_vlm.tasks.gui import compose
from raytune_vlm.tasks.gui.geometry import Frame, Window, span_of
from raytune_vlm.tasks.gui.records import Action, Element
from raytune_vlm.tasks.gui.settings import GuiOptions

_POSITIONS = ("first", "middle", "last")


@dataclass
class Asked(Tokens):
    """A grounding conversation, with what it asks about. The elements are placed on the image as it is shown."""

    task: str = ""
    elements: Sequence[Element] = ()


@dataclass(frozen=True)
class Viewer:
    """An example is JSON: `sizes` of its images, and either `elements` or a navigation `task`."""

    tokeniser: Tokeniser
    options: GuiOptions
    units: str

    def frame(self, size: Sequence[int]) -> Frame:
        """Qwen-VL's pixels are those of the resized screenshot. Other families have no one such size."""
        if self.units == "pixels" and self.tokeniser.family.grid_positions:
            images = self.tokeniser.processor.image_processor
            size = [cells * images.patch_size * images.merge_size for cells in self.tokeniser.expansion(*size)[1][::-1]]
        return Frame(self.units, span_of(self.units, size))

    def usual_task(self, example: dict[str, Any]) -> str:
        return example["grounding"] or self.options.heaviest()

    def fixed(self, example: dict[str, Any], training: bool = False) -> Tokens:
        """With nothing drawn by chance. Of a conversation's elements, only the first: see `turns`."""
        if "elements" not in example:
            return self._move(example, training)
        task, position = self.usual_task(example), self.options.image_position.replace("random", "middle")
        asking = compose.Asking(task, self.options.prompts.grounding(task, 0, self.units), position)
        return self._ask([Element(**example["elements"][0])], asking, example["sizes"][0], example.get("desirable"))

    def drawn(
        self, example: dict[str, Any], group: np.random.RandomState, own: np.random.RandomState
    ) -> tuple[Tokens, Window | None]:
        """For training. The task, wording, image position and crop come from `group`, and the elements from `own`."""
        if "elements" not in example:
            return self.fixed(example, training=True), None
        options, size = self.options, example["sizes"][0]
        names, weights = zip(*sorted(options.tasks.items()), strict=True)
        task = names[group.choice(len(names), p=np.divide(weights, sum(weights)))]
        wording, position = int(group.randint(1 << 30)), _POSITIONS[group.randint(3)]
        task = example["grounding"] or task
        instruction = options.prompts.grounding(task, wording * options.vary_prompts, self.units)
        asking = compose.Asking(task, instruction, options.image_position.replace("random", position))
        elements = [Element(**example["elements"][at]) for at in own.permutation(len(example["elements"]))]
        window = Window.draw(size, options.crop, group) if options.crop != (1, 1) else None
        if window and (within := _within(window, elements, size)):
            elements, size = within, (window.width, window.height)
        else:
            window = None
        turns = min(example["turns"], len(elements))
        while turns:
            try:
                return self._ask(elements[:turns], asking, size, example.get("desirable")), window
            except RecordError:  # too long, or a crop so narrow that the processor refuses it
                turns = turns * 3 // 4
        return self.fixed(example), None  # which was found to fit when the record was read

    def _tokens(self, conversation: Any, sizes: Sequence[Sequence[int]]) -> Tokens:
        return self.tokeniser(conversation, [Picture("", b"", width, height) for width, height in sizes])

    def _ask(
        self, elements: Sequence[Element], asking: compose.Asking, size: Sequence[int], desirable: bool | None
    ) -> Asked:
        frame = self.frame(size)
        rejected = compose.rejected_text(elements[0], asking.task, frame)
        conversation = compose.with_feedback(compose.grounding(elements, asking, frame), rejected, desirable)
        tokens = self._tokens(conversation, [size])
        return Asked(**vars(tokens), task=asking.task, elements=elements)

    def _move(self, example: dict[str, Any], training: bool) -> Tokens:
        history, sizes = self.options.history, example["sizes"]
        steps = [*example["history"], example["actions"]]
        frames = map(self.frame, sizes if "v" in history.mode else sizes * len(steps))
        *earlier, answer = (
            compose.action_text([Action(**action) for action in step], frame)
            for step, frame in zip(steps, frames, strict=True)
        )
        opening = self.options.prompts.opening(example["task"], example["space"], self.units)
        rejected = compose.action_text([Action(**one) for one in example.get("rejected", ())], self.frame(sizes[-1]))
        supervised = history.supervised and training and not rejected and "desirable" not in example
        conversation = compose.navigation(opening, earlier, answer, history.mode, supervised)
        return self._tokens(compose.with_feedback(conversation, rejected, example.get("desirable")), sizes)


def _within(window: Window, elements: Sequence[Element], size: Sequence[int]) -> list[Element]:
    moved = []
    for element in elements:
        given = element.box, element.point, element.rejected
        box, point, rejected = (place and window.place(place, size) for place in given)
        if (box or not element.box) and (rejected or not element.rejected):
            moved.append(replace(element, box=box, point=point, rejected=rejected))
    return moved


@functools.lru_cache(4)
def cropped(image: bytes, window: Window) -> bytes:
    return as_file(window.cut(decode(image)))
