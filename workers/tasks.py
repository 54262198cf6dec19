"""Ending background tasks."""

import asyncio


async def cancel(task: asyncio.Task[None]) -> None:
    """Cancels a task and waits for it to end. Raises what it had failed with, if anything."""
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
