"""Answers the hub's query about what this member's admission would do to given pods."""

import asyncio
from collections.abc import AsyncGenerator

from hyperfed.errors import UnavailableError
from hyperfed.v1 import inquiry_pb2 as pb
from hyperfed_agent.core.model import Sample
from hyperfed_agent.driver import Driver

_POLL_SECONDS = 0.01


async def answer_admission(
    driver: Driver, question: pb.AdmissionQuestion
) -> AsyncGenerator[pb.Answer]:
    core, samples = driver.core, list(map(Sample.of, question.pods))
    if not core.synced:
        raise UnavailableError("it has yet to read its cluster")
    core.ask_admission(samples, driver.now())
    driver.wake()
    while (reported := core.admission_answer([sample.shape for sample in samples])) is None:
        await asyncio.sleep(_POLL_SECONDS)
    yield pb.Answer(admission=pb.AdmissionAnswer(reported=reported))
