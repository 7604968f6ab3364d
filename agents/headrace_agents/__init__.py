"""The agent SDK: act on the newest policy, and publish what happened."""

from headrace_agents.agent import Agent
from headrace_agents.checks import InputError
from headrace_agents.decisions import Decision
from headrace_agents.episode import Episode
from headrace_agents.pacing import Pacer
from headrace_agents.sender import Delivery, DeliveryError
from headrace_infra.kafka import UnavailableError
from headrace_schemas.errors import HeadraceError

__all__ = [
    "Agent",
    "Decision",
    "Delivery",
    "DeliveryError",
    "Episode",
    "HeadraceError",
    "InputError",
    "Pacer",
    "UnavailableError",
]
