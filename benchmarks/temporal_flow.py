"""Five calls in a row, as a Temporal workflow."""

from datetime import timedelta

from temporalio import activity, workflow


@activity.defn
async def add(n: int) -> int:
    return n + 1


@workflow.defn
class Five:
    @workflow.run
    async def run(self, n: int) -> int:
        for _ in range(5):
            n = await workflow.execute_local_activity(add, n, start_to_close_timeout=timedelta(seconds=10))
        return n
