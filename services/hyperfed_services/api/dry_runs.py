"""Has agents try pods by a dry run. What they learn reaches the controller in their reports."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import aclosing

from hyperfed.errors import UnavailableError
from hyperfed.v1 import inquiry_pb2 as pb
from hyperfed_hub.cache.state import FleetState
from hyperfed_hub.dryrun.admission_queries import Question, Questions
from hyperfed_services.api.agent_proxy import AgentProxy
from hyperfed_services.election.leader_service import LeaderService
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.wire.agent_messages import sample_message

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 3
_PAUSE_SECONDS = 0.2
_REPORT_POLL_SECONDS = 0.01


async def ask(
    proxy: AgentProxy, state: FleetState, questions: Sequence[Question], clock: Clock
) -> bool:
    """Return whether `state` has learned anything. A member that doesn't answer is skipped."""
    return any(await asyncio.gather(*(_ask(proxy, state, each, clock) for each in questions)))


async def _ask(proxy: AgentProxy, state: FleetState, question: Question, clock: Clock) -> bool:
    cluster, sample = question
    message = pb.Question(admission=pb.AdmissionQuestion(pods=[sample_message(sample)]))
    try:
        async with clock.timeout(_ANSWER_SECONDS):
            async with aclosing(proxy.ask(cluster, message)) as answers:
                reported = any([answer.admission.reported async for answer in answers])
            while reported and (member := state.members.get(cluster)):
                if sample.shape in member.admissions:
                    return True
                await clock.sleep(_REPORT_POLL_SECONDS)
    except (UnavailableError, TimeoutError) as error:
        log.debug("no dry run in %s: %s", cluster, error or "it took too long")
    return False


async def ask_about_waiting(leader_service: LeaderService, clock: Clock) -> None:
    """Runs for as long as this process is the leading controller."""
    controller = leader_service.controller()
    questions = Questions(controller.scheduler)
    while leader_service.ask:
        await clock.sleep(_PAUSE_SECONDS)
        try:
            await controller.thread.until_readable()
        except UnavailableError:  # The term has ended during a decision.
            return
        await leader_service.ask(controller.state, questions.due(clock.now()))
