"""Decisions whose rewards come later, and the events that report on them."""

import math
import os
from collections.abc import Sequence
from random import Random
from typing import NamedTuple, TypeAlias
from uuid import UUID

import numpy as np
from opentelemetry.trace import SpanContext

from headrace_agents import checks
from headrace_agents.choosing import Action, choose
from headrace_agents.connection import Parts
from headrace_agents.packing import Packer
from headrace_agents.serving import Serving
from headrace_infra import telemetry
from headrace_schemas.decisions import Decided, Ending, Event, Outcome
from headrace_schemas.errors import HeadraceError
from headrace_schemas.plain import episode_number
from headrace_schemas.records import now_micros
from headrace_schemas.spaces import MAX_ACTION_VALUES
from headrace_schemas.steps import pack_scalars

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
    observation: bytes
    mask: bytes
    span: SpanContext


def question(packer: Packer, observation: object, id: object, episode_id: object, mask: object) -> Question:
    return Question(
        os.urandom(16).hex() if id is None else checks.name("id", id),
        None if episode_id is None else checks.name("episode_id", episode_id),
        packer.observation(observation),
        packer.mask("mask", mask),
        telemetry.current_context(),
    )


def require_window(serving: Serving) -> float:
    """Gives the exploration level for decisions."""
    if (level := serving.policy.model.manifest.decision_exploration) is None:
        raise HeadraceError(
            "decisions need rewards.window_seconds in the learner's settings: how long each waits for its rewards"
        )
    return level


def answer(parts: Parts, loop: str, packer: Packer, questions: Sequence[Question]) -> list[Decision]:
    if not (isinstance(questions, Sequence) and all(isinstance(asked, Question) for asked in questions)):
        raise checks.refuse("questions", "a list of what Agent.question returns", questions)
    if not questions:
        return []
    serving = parts.serving
    choices = choose(
        serving._replace(exploration=require_window(serving)),
        b"".join([asked.observation for asked in questions]),
        b"".join([asked.mask for asked in questions]),
        # The id seeds exploration, so that a retry draws the same on any replica.
        [Random(f"{loop}/{asked.id}") for asked in questions],
    )
    events: list[Event] = []
    answers, now = [], now_micros()
    for place, (asked, choice) in enumerate(zip(questions, choices, strict=True)):
        action, packed, probability, version, rollout, level, arm = choice
        alone = asked.episode is None
        episode = episode_number(f"decision/{asked.id}" if asked.episode is None else asked.episode)
        # Times put an episode in order, so those of one batch rise.
        time = now - len(questions) + 1 + place
        scalars = pack_scalars(episode, 0, time, version, rollout, 0.0, probability, level, arm, alone, False)
        step = b"".join([scalars, packed, packed, asked.mask, packer.no_mask, asked.observation])
        events.append(Decided(asked.id, asked.episode, step))
        answers.append(Decision(asked.id, action, None if math.isnan(probability) else probability, version))
    parts.sender.add_events(events, [asked.span for asked in questions])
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


def ending(packer: Packer | None, episode_id: object, observation: object, truncated: object) -> Ending:
    last = packer.observation(observation) if packer else b""
    return Ending(checks.name("episode_id", episode_id), now_micros(), checks.flag("truncated", truncated), last)
