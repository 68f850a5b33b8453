"""How the same workers are handed one run after another."""

import asyncio

import pytest

from raytune_vlm import RunError
from raytune_vlm.jobs.ray import mailbox
from raytune_vlm.jobs.ray.mailbox import OutcomeEvent, WorkerMailbox

FINISHED = OutcomeEvent({"status": "finished"})


def test_a_run_outlives_a_restart_and_every_rank_gets_the_next():
    async def play():
        box = WorkerMailbox()
        assert await box.begin(["a"], False) and not await box.begin(["early"], False)
        assert await box.next_run(0) == await box.next_run(0) == (1, ["a"], False)
        await box.stop()
        await box.put(FINISHED)
        ranks = [asyncio.create_task(box.next_run(done)) for done in (1, 1, 0)]
        await asyncio.sleep(0)
        assert await box.begin(["b"], False)
        assert await asyncio.gather(*ranks) == [(2, ["b"], False)] * 3
        with pytest.raises(TimeoutError):  # the stop was the first run's
            await asyncio.wait_for(box.until_stopped(), 0.01)
        await box.close()
        assert await box.next_run(1) == (2, ["b"], False)

    asyncio.run(play())


@pytest.mark.parametrize(("last", "event"), [(True, FINISHED), (False, OutcomeEvent(RunError())), (False, FINISHED)])
def test_workers_end_after_the_last_run_an_error_or_a_long_wait(monkeypatch, last, event):
    monkeypatch.setattr(mailbox, "_IDLE_SECONDS", 600 if last or event != FINISHED else 0.01)

    async def play():
        box = WorkerMailbox()
        await box.begin(["a"], last)
        await box.put(event)
        assert await asyncio.wait_for(box.next_run(1), 10) is None and not await box.begin(["b"], False)

    asyncio.run(play())
