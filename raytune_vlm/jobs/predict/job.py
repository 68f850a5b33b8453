"""One prediction job from beginning to end: what is left to do, doing it, and accounting for every record."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from raytune_vlm.data.tables import Unit
from raytune_vlm.data.unread import Unread, is_ignored, merged
from raytune_vlm.errors import UserError
from raytune_vlm.events import NoteEvent, ProgressEvent, Sink, WarningEvent
from raytune_vlm.jobs.predict import parts
from raytune_vlm.jobs.predict.folder import JobFolder
from raytune_vlm.jobs.predict.inputs import Records
from raytune_vlm.jobs.predict.parts import Manifest
from raytune_vlm.jobs.ray.runtime import Runtime
from raytune_vlm.lm.sampling import SamplingParams
from raytune_vlm.models.settings import Precision
from raytune_vlm.recipe import Recipe
from raytune_vlm.settings import fingerprint
from raytune_vlm.tasks.reading import accounts_for_fields

_SHOWN_REJECTS = 5
_STAGE = "Predicting"


def settings_of(recipe: Recipe, given: Records, sampling: SamplingParams, precision: Precision) -> dict[str, Any]:
    """All that decides a record's answer, beside the record. Defaults are left out, as in a run's identity."""
    sections = ("model.", "lora.", f"{given.task.name}.", "train.seed")
    found = {key: value for key, value in recipe.identity(changed_only=True).items() if key.startswith(sections)}
    found |= {"model": given.task.model_key(), "precision": precision, "reader": given.key()}
    found |= asdict(sampling) | {"max_new_tokens": recipe.eval.max_new_tokens}
    return json.loads(json.dumps(found | {f"input.{key}": value for key, value in given.settings().items()}))


class Job:
    def __init__(
        self, recipe: Recipe, given: Records, sampling: SamplingParams, folder: JobFolder, runtime: Runtime, sink: Sink
    ) -> None:
        self.recipe, self.given, self.sampling, self.folder = recipe, given, sampling, folder
        self.runtime, self.sink = runtime, sink
        self.precision: Precision = "fp32" if runtime.device() == "cpu" else runtime.layout(recipe).precision
        self.settings = settings_of(recipe, given, sampling, self.precision)
        self._warned: set[str] = set()

    def _key(self, unit: Unit) -> str:
        return fingerprint(self.settings, unit.file, unit.first, unit.digest)

    def run(self, overwrite: bool) -> dict[str, Any]:
        folder = self.folder
        if result := folder.result(self.settings, map(self._key, self.given.units()), overwrite):
            self.sink(NoteEvent("This prediction has already finished."))
        else:
            keys = self._predict()
            folder.join(keys)
            folder.finish(keys, result := self._account(folder.in_order(keys)))
        folder.tidy()
        return result

    def _predict(self) -> list[str]:
        """Writes the parts that are missing. Returns the key of every unit."""
        from raytune_vlm.jobs.predict.pool import Pool

        pool, keys, total, done, answered = Pool(self.runtime, self.given), list[str](), 0, 0, 0
        for unit in self.given.units():
            if not keys:
                self._try_out(unit)
            keys.append(key := self._key(unit))
            current, kept = self.folder.current(key), list[Manifest]()
            for part in current.values():  # on another kind of device, parts were cut elsewhere and may overlap
                kept += [part] * (not kept or part.start >= kept[-1].end)
            starts = [0, *(part.end for part in kept)]
            if not kept or not kept[-1].last or [part.start for part in kept] != starts[:-1]:
                pool.add(unit, key, {part.start: part.end for part in kept if part.end > part.start})
            total, done = total + unit.count, done + sum(part.count for part in kept)
            answered += sum(part.predictions for part in kept)
        if not keys:
            raise UserError(f"{self.given.source.path} has no records")
        if self.runtime.started:
            self.runtime.require_room()
        self.folder.begin(self.settings)
        if answered:
            self.sink(NoteEvent(f"Resuming: {answered:,} prediction(s) are kept."))
        self.sink(ProgressEvent(_STAGE, min(done, total), total))
        for count in pool.run(self.recipe, self.precision, self.sampling, self.folder, total - done):
            self.sink(ProgressEvent(_STAGE, min(done := done + count, total), total))
        self.sink(ProgressEvent(_STAGE, total, total))
        return keys

    def _try_out(self, unit: Unit) -> None:
        """Reads the first records here, so that a wrong format is said before Ray starts and the model loads."""
        first = next(parts.cut(self.given, unit, "", {}, parts.ON_CPU)).manifest
        if first.unusable and not first.used and self.recipe.data.max_rejected < 1:
            advice = "See --format; or, to go on all the same, add data.max_rejected=1."
            fault = f"{self.given.source.path}: none of its first {first.unusable} record(s) can be used:"
            raise UserError("\n".join([fault, *_listed(first.rejects[:_SHOWN_REJECTS]), advice]))
        self._warn_of(Unread(**one) for one in first.unread)

    def _warn_of(self, unread: Iterable[Unread]) -> None:
        for one in unread if accounts_for_fields(self.given.task, self.given.source) else ():
            if not is_ignored(one.name, [*self.given.source.ignore, *self._warned]):
                self._warned.add(one.name)
                advice = f"input.fields reads it; input.ignore=[{one.name}] says that this is meant"
                self.sink(WarningEvent(f"the model is not shown `{one.name}`, such as {one.example}. {advice}."))

    def _account(self, manifests: Iterable[Manifest]) -> dict[str, Any]:
        """Raises UserError where too many records were unusable. The parts then stay, for the next try."""
        sums, notes, unread, shown = Counter[str](), Counter[str](), list[Unread](), list[dict[str, Any]]()
        for part in manifests:
            sums.update({name: getattr(part, name) for name in ("used", "unusable", "predictions", "cut_off")})
            sums["rejected"] += len(part.rejects)
            notes.update(part.notes)
            unread = merged([*unread, *(Unread(**one) for one in part.unread)])
            shown = [*shown, *part.rejects][:_SHOWN_REJECTS]
        self._warn_of(unread)
        for note, count in notes.items():
            self.sink(NoteEvent(f"{count:,} sample(s) {note}."))
        if sums["cut_off"]:
            self.sink(WarningEvent(f"{sums['cut_off']:,} answer(s) reached the token limit; see --max-new-tokens."))
        lines = [f"{sums['rejected']:,} record(s) rejected, which {self.folder.rejects} lists:", *_listed(shown)]
        unusable, total, allowed = sums["unusable"], sums["used"] + sums["unusable"], self.recipe.data.max_rejected
        if unusable > allowed * total or not sums["used"]:
            fault = f"{unusable:,} of {total:,} records are unusable, above data.max_rejected ({allowed:g})."
            advice = (
                f"The others' {sums['predictions']:,} prediction(s) are in {self.folder.output}. Mend the input or "
                "raise the limit, and run the command again: it keeps what it can."
            )
            if not sums["used"]:
                fault, advice = f"{self.given.source.path} has no usable records.", ""
            raise UserError("\n".join([fault, *lines * bool(shown), advice]).strip())
        if shown:
            self.sink(WarningEvent("\n".join(lines)))
        return {"records": sums["used"], **{name: sums[name] for name in ("rejected", "predictions", "cut_off")}}


def _listed(rejects: Iterable[Mapping[str, Any]]) -> list[str]:
    return [f"  {one['file']}, record {one['record']}: {one['reason']}" for one in rejects]
