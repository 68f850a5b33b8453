import pytest

from raytune_vlm.jobs.predict import parts, pool
from raytune_vlm.jobs.run.answer import predictor_of


class Interrupted(Exception):
    pass


@pytest.fixture
def here(monkeypatch):
    """The pool's work, in parts of three and in this process. It notes what it answers, and may stop part way."""

    class Here:
        answered, stop_after = [], None

        def __init__(self, runtime, given):
            self.given, self.waiting = given, []

        def add(self, *work):
            self.waiting.append(work)

        def run(self, recipe, precision, sampling, job, left):
            predictor, Here.answered = predictor_of(recipe, print, self.given.task), []
            for part in (one for work in self.waiting for one in parts.cut(self.given, *work, parts.Limit(3, 3))):
                if len(Here.answered) == Here.stop_after:
                    Here.stop_after = None
                    raise Interrupted
                job.write(part.manifest, lines := parts.answer(part, predictor, sampling))
                Here.answered += [line["id"] for line in lines]
                yield part.manifest.count

    monkeypatch.setattr(pool, "Pool", Here)
    return Here
