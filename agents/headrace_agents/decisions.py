"""Decisions whose rewards come later, and the events that report on them."""

import math
import os
from collections.abc import Sequence
from functools import partial
from random import Random
from typing import NamedTuple, TypeAlias
from uuid import UUID

import numpy as np
from msgspec.structs import astuple
from opentelemetry.trace import SpanContext

from headrace_agents import checks
from headrace_agents.choosing import Action, Asked, choose
from headrace_agents.connection import Parts
from headrace_agents.deferred import Pending, Piece
from headrace_agents.packing import Packer
from headrace_agents.serving import Serving, Sight
from headrace_infra import telemetry
from headrace_schemas.arms import draw_arm, timed_segment
from headrace_schemas.decisions import Decided, Ending, Event, Outcome
from headrace_schemas.errors import HeadraceError
from headrace_schemas.plain import episode_number
from headrace_schemas.records import now_micros
from headrace_schemas.spaces import MAX_ACTION_VALUES
from headrace_schemas.steps import LIVE, pack_scalars

Name: TypeAlias = str | int | UUID


class Decision(NamedTuple):
    id: str
    action: Action
    probability: float | None
    version: int


class Question(NamedTuple):
    """Made by `Agent.question`."""

    id: str
    episode: str | None
    sight: Sight
    mask: Piece
    span: SpanContext


def question(serving: Serving, observation: object, id: object, episode_id: object, mask: object) -> Question:
    return Question(
        os.urandom(16).hex() if id is None else checks.name("id", id),
        None if episode_id is None else checks.name("episode_id", episode_id),
        serving.see(observation),
        serving.packing.mask("mask", mask),
        telemetry.current_context(),
    )


def require_window(serving: Serving) -> float:
    """Gives the exploration level for decisions."""
    if (level := serving.decision_exploration) is None:
        raise HeadraceError(
            "decisions need rewards.window_seconds in the learner's settings: how long each waits for its rewards"
        )
    return level


def answer(parts: Parts, loop: str, questions: Sequence[Question]) -> list[Decision]:
    if not (isinstance(questions, Sequence) and all(isinstance(asked, Question) for asked in questions)):
        raise checks.refuse("questions", "a list of what Agent.question returns", questions)
    if not questions:
        return []
    serving, now = parts.serving, now_micros()
    level, canary = require_window(serving), serving.canary
    episodes = [episode_number(f"decision/{q.id}" if q.episode is None else q.episode) for q in questions]
    # No replica knows how many steps an episode has had, so its segments go by the clock.
    segment = timed_segment(canary.policy.version, now, serving.segment_micros) if canary else 0
    segments, asked = [0 if question.episode is None else segment for question in questions], []
    for question, episode, segment in zip(questions, episodes, segments, strict=True):
        arm = draw_arm(canary.policy.version, canary.share, episode, segment) if canary else LIVE
        # The id seeds exploration, so that a retry draws the same on any replica.
        asked.append(Asked(question.sight, question.mask, arm, Random(f"{loop}/{question.id}")))
    events: list[Event] = []
    answers = []
    for place, (question, choice) in enumerate(zip(questions, choose(serving, level, asked), strict=True)):
        action, packed, probability, version, rollout, explored, arm = astuple(choice)
        # Times put an episode in order, so those of one batch rise.
        place_in_log = episodes[place], segments[place], now - len(questions) + 1 + place
        scalars = pack_scalars(
            *place_in_log, version, rollout, 0.0, probability, explored, arm, question.episode is None, False
        )
        pieces = [scalars, packed, packed, question.mask, serving.packing.no_mask, question.sight.packed]
        if serving.packer and isinstance(question.sight.packed, bytes):
            events.append(Decided(question.id, question.episode, b"".join(pieces)))
        else:
            parts.sender.defer(Pending(pieces, partial(Decided, question.id, question.episode)))
        answers.append(Decision(question.id, action, None if math.isnan(probability) else probability, version))
    parts.sender.add_events(events, [question.span for question in questions])
    return answers


def reward(decision_id: object, value: object, reward_id: object, sender: object) -> Outcome:
    return Outcome(
        checks.name("decision_id", decision_id),
        os.urandom(8).hex() if reward_id is None else checks.name("reward_id", reward_id),
        now_micros(),
        checks.reward(value),
        sender=None if sender is None else checks.name("sender", sender),
    )


def override(packer: Packer | None, decision_id: object, action: object) -> Outcome:
    """Without a packer, the spaces are not known here, and the joiner checks the action."""
    if packer:
        packer.action("action", action)
    values = checks.array("action", action, None)
    if not (0 < values.size <= MAX_ACTION_VALUES and np.isfinite(values).all()):
        raise checks.refuse("action", f"an integer, or 1 to {MAX_ACTION_VALUES:,} finite numbers", action)
    whole = not values.ndim and values == int(values) and abs(int(values)) < 2**31
    applied = int(values) if whole else values.astype(float).ravel().tolist()
    return Outcome(checks.name("decision_id", decision_id), os.urandom(8).hex(), now_micros(), None, applied)


def ending(episode_id: object, truncated: object) -> Ending:
    return Ending(checks.name("episode_id", episode_id), now_micros(), checks.flag("truncated", truncated), b"")
