"""Every check of one version. That it agrees with torch was checked before it was published."""

import math
from contextlib import closing

import numpy as np

from headrace_agents.policy import Policy
from headrace_infra import policies
from headrace_infra.reading import PartitionReader
from headrace_learner.settings import Settings
from headrace_learner.validation import off_policy
from headrace_learner.validation.logged import unseen_steps
from headrace_learner.validation.report import Finding, Report
from headrace_schemas.errors import HeadraceError
from headrace_schemas.records import VersionRef
from headrace_schemas.steps import Steps, action_rule

# Student's t for 95%, with one degree of freedom fewer than there are episodes.
_EPISODES, _T = 20, 2.093


def evaluate(settings: Settings, ref: VersionRef, live_ref: VersionRef) -> Report:
    cluster = settings.kafka.cluster
    with PartitionReader(cluster, settings.topics.policies) as reader:
        policy = Policy(policies.fetch(reader, ref))
        live = Policy(policies.fetch(reader, live_ref)) if live_ref.version not in (0, ref.version) else None
    exclusions = policies.orders(cluster, settings.topics).exclusions
    steps = unseen_steps(cluster, settings.topics.transitions, policy.model.manifest, exclusions)
    findings = [_outputs(policy, steps)]
    if findings[0].result != "failed":
        if env := settings.rollout.validation_env or settings.spaces.env:
            findings += _episodes(policy, live, env, settings.rollout.segment_steps)
        gamma = settings.for_spaces(policy.spaces).algorithm.gamma
        if not gamma or (len(steps) and steps["terminated"].all()):
            findings += off_policy.one_step(policy, steps)
        else:
            compared = {"fitted Q": policy} | ({"fitted Q of the live version": live} if live else {})
            findings += off_policy.multi_step(compared, steps, gamma)
    return Report(ref.version, live_ref.version, len(steps), findings)


def _outputs(policy: Policy, steps: Steps) -> Finding:
    if len(steps):
        expected, valid = action_rule(policy.spaces.action, off_policy.greedy_actions(policy, steps))
        if wrong := int((~valid.reshape(len(steps), -1).all(1)).sum()):
            return Finding("outputs", "failed", f"{wrong:,} of {len(steps):,} actions are not {expected}")
    detail = f"finite and as in torch when published, and valid on {len(steps):,} new observations"
    return Finding("outputs", "passed", detail)


def _episodes(policy: Policy, live: Policy | None, env: str, max_steps: int) -> list[Finding]:
    """Both versions get the same starts, which no earlier validation has used."""
    from headrace_agents.environments import make_environments, spaces_of  # Gymnasium is slow to import.
    from headrace_agents.evaluation import greedy_returns

    if (spaces := spaces_of(env)) != policy.spaces:
        raise HeadraceError(f"rollout.validation_env: {env} has {spaces}, but the loop has {policy.spaces}")
    seed = 2**40 + _EPISODES * policy.version
    with closing(make_environments(env, _EPISODES)) as environments:
        ours = np.array(greedy_returns(policy, environments, seed, max_steps))
        theirs = np.array(greedy_returns(live, environments, seed, max_steps)) if live else ours
    if not np.isfinite([ours, theirs]).all():
        raise HeadraceError(f"{env} gave a return that is not finite")
    findings = [Finding("episodes", "advisory", f"mean return of {_EPISODES} in {env}", *_interval(ours))]
    if live:
        estimate, low, high = _interval(ours - theirs)
        detail = f"against the {theirs.mean():.4g} of version {live.version}"
        findings.append(Finding("episodes difference", "failed" if high < 0 else "passed", detail, estimate, low, high))
    return findings


def _interval(values: np.ndarray) -> tuple[float, float, float]:
    mean, half = float(values.mean()), _T * float(values.std(ddof=1)) / math.sqrt(len(values))
    return mean, mean - half, mean + half
