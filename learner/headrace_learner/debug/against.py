"""Where another version would have acted differently."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace_agents.policy import Policy
from headrace_infra import policies
from headrace_infra.kafka import Cluster
from headrace_learner.debug.search import Found, Search
from headrace_learner.release.orders import Orders
from headrace_learner.validation.off_policy import greedy_actions
from headrace_schemas.actions import to_unit
from headrace_schemas.steps import find_faults
from headrace_schemas.topics import Topics

# On the scale from −1 to 1.
_BOX_TOLERANCE = 0.01


def differences(
    cluster: Cluster, topics: Topics, name: str, search: Search, facts: dict[str, Any]
) -> Iterator[tuple[Found, dict[str, list[Any]]]]:
    """Those steps, each with a column of its actions there. `facts` counts all but invalid ones."""
    policy = Policy(policies.read_version(cluster, topics, Orders(cluster, topics).version_called(name)))
    facts |= {"against": policy.version, "compared": 0, "differing": 0}
    for sent in search:
        valid = np.ones(len(sent.steps), bool)
        for fault in find_faults(sent.steps, search.spaces):
            valid[fault.rows] = False
        if not len((found := sent.only(valid)).steps):
            continue
        differing, actions = _differing(policy, found)
        facts["compared"], facts["differing"] = facts["compared"] + len(found.steps), facts["differing"] + len(actions)
        if actions:
            yield differing, {"other_action": actions}


def _differing(policy: Policy, found: Found) -> tuple[Found, list[Any]]:
    """A Box action differs if it is further off than the step's noise could reach."""
    steps, space = found.steps, policy.spaces.action
    actions = greedy_actions(policy, steps)
    if space.n:
        differs = np.array(actions != steps["action"])
    else:
        distance = np.abs(to_unit(actions, space) - to_unit(steps["action"], space)).max(1)
        differs = ~(distance <= 2 * steps["exploration"] + _BOX_TOLERANCE)
    return found.only(differs), actions[differs].tolist()
