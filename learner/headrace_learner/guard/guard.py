"""The `guarded` strategy: the newest version is validated, then canaried, then promoted or rolled back."""

from collections.abc import Callable
from contextlib import suppress

import msgspec

from headrace_infra.kafka import Cluster
from headrace_infra.reading import OffsetGoneError
from headrace_learner.alerts import Alerts
from headrace_learner.guard.evidence import Evidence
from headrace_learner.guard.sequential import Trial, Verdict, terms_for
from headrace_learner.guard.usual import UsualReturns
from headrace_learner.guard.validator import Validator
from headrace_learner.ranks.team import Team
from headrace_learner.release.draft import UNSENT, Draft
from headrace_learner.settings import Settings
from headrace_learner.watch.returns import ReturnWatch
from headrace_schemas.arms import MAX_SHARE
from headrace_schemas.control import Canary, Shift, Usual
from headrace_schemas.records import Manifest, VersionRef

GUARD = "guard"
_LEAST_USUAL = 30
_FAILURES_TO_ALERT = 5
_SCOUT_AFTER_EPISODES = 50
_VERDICTS: dict[Verdict, str] = {
    "promoted": "its returns are {}",
    "rolled_back": "its returns are lower than the live version's",
    "inconclusive": "its returns could not be told from the live version's in time",
}


class Guard:
    """All that it must not forget is in the draft's state, which commits with the rollout record."""

    def __init__(
        self,
        settings: Settings,
        team: Team,
        returns: ReturnWatch,
        alerts: Alerts,
        doubt: Callable[[], str | None],
    ) -> None:
        """`doubt` says why rewards cannot be trusted just now, if they cannot."""
        self._settings, self._team, self._alerts, self._doubt = settings, team, alerts, doubt
        self._evidence = Evidence(settings, team.spaces, returns.tally)
        returns.listener = self._evidence.unread.append
        self._validator: Validator | None = None
        self._chosen_at = self._failures = self._scouted = 0
        self._doubted: str | None = None
        self._shown: tuple[int, dict[str, float]] = (-1, {})
        self.chosen: VersionRef | None = None
        """The next candidate, until its canary starts."""
        self.activity = "starting"

    def resume(self, draft: Draft, cluster: Cluster) -> None:
        """Call before ingest's first step."""
        self._evidence.usual = UsualReturns(draft.state.usual)
        if (canary := draft.state.canary) and canary.topic_id == self._team.totals.topic_id:
            self._evidence.start(canary, draft.rollout.candidate_share)
            with suppress(OffsetGoneError):
                return self._evidence.catch_up(cluster, self._team.totals)
        return draft.cancel(GUARD, "Kafka no longer holds its evidence")

    def close(self) -> None:
        if self._validator:
            self._validator.close()
        self._validator = self.chosen = None

    @property
    def busy(self) -> bool:
        return self._validator is not None

    @property
    def usual(self) -> Usual:
        return self._evidence.usual.saved()

    def evidence(self) -> dict[str, float]:
        if not (trial := self._evidence.trial):
            return {}
        # The interval costs time in proportion to the episodes, so it is worked out as they grow by a share.
        if not 0 <= trial.episodes - self._shown[0] <= trial.episodes // 200:
            self._shown = trial.episodes, trial.evidence()
        return self._shown[1]

    def forget_usual(self) -> None:
        self._evidence.usual = UsualReturns(Usual(self._evidence.usual.version, ruled=self._evidence.usual.ruled))

    def step(self, draft: Draft, latest: Manifest | None, paused: bool) -> None:
        if self._evidence.trial and not draft.state.canary:
            self._evidence.stop()
        if draft.served != self._evidence.usual.version:
            self._evidence.follow(draft.served)
        self._watch_rewards(draft, self._evidence.look(draft.rollout.live.version))
        if (doubt := self._doubt()) != self._doubted:
            draft.note("held" if doubt else "released", draft.served, GUARD, doubt or "rewards come in time again")
            self._doubted = doubt
        held = "the reward has shifted" if draft.state.shift else doubt
        if held or paused:
            draft.cancel(GUARD, held or "promotion is paused")
            if self._evidence.trial:
                self._evidence.stop()
            self.close()
            self.activity = f"promotion is held, since {held}"
        elif self._evidence.trial:
            self._judge(draft, self._evidence.trial)
            self._scout(draft, latest)
        else:
            self._prepare(draft, latest)

    def _watch_rewards(self, draft: Draft, found: Shift | None) -> None:
        if found and not draft.state.shift:
            draft.remember(shift=found)
            draft.note("held", found.version, GUARD, "the reward has shifted", msgspec.to_builtins(found))
        elif (shift := draft.state.shift) and self._evidence.usual.is_over(shift):
            draft.remember(shift=None)
            draft.note("released", shift.version, GUARD, "returns are back where they were")
        self._alerts.set_if(
            "guard shift",
            (shift := draft.state.shift)
            and f"the mean return went from {shift.before:.4g} to {shift.after:.4g} under an unchanged version, "
            "so promotion is held. Check the reward; if it is right, run `headrace policies resume`.",
        )
        tally = self._evidence.tally
        self._alerts.set_if(
            "guard quiet",
            tally.abandoned > max(_LEAST_USUAL, 4 * tally.finished)
            and "most episodes go quiet before they end, and canaries count only their first steps. "
            "If their steps are that far apart, raise rollout.quiet_seconds.",
        )

    def _prepare(self, draft: Draft, latest: Manifest | None) -> None:
        rollout, stored = draft.rollout, self._team.totals.head.steps
        # With nothing live, no agent can act, so there are neither new steps to wait for nor returns to compare with.
        first = not (rollout.live.version or rollout.proven)
        if not latest:
            self.close()
        if not self.chosen:
            settled = rollout.latest == rollout.live and rollout.proven
            if not (latest and latest.updates and latest.version > draft.state.judged) or settled:
                self.activity = "waiting for a new version"
            elif not first and (known := len(self._evidence.usual)) < _LEAST_USUAL:
                self.activity = f"waiting for episodes of the live version: {known} of {_LEAST_USUAL}"
            elif rollout.latest.offset != UNSENT:
                self.chosen, self._chosen_at = rollout.latest, min(latest.steps, stored)
        if self.chosen and not self._validator:
            if not first and (fresh := stored - self._chosen_at) < (wanted := self._settings.rollout.validation_steps):
                self.activity = f"version {self.chosen.version} waits for steps to be validated on: {fresh} of {wanted}"
            else:
                self._validator = Validator(self._settings, self.chosen, rollout.live)
                self.activity = f"validating version {self.chosen.version}"
        if self.chosen and self._validator and (result := self._validator.result()):
            chosen = self.chosen
            self.close()
            self._alerts.set_if(
                "guard validation", isinstance(result, str) and f"no version can be validated: {result}"
            )
            if isinstance(result, str) or not result.passed:
                reason = f"validation failed: {result}" if isinstance(result, str) else result.summary
                draft.remember(judged=chosen.version)
                draft.note("rejected", chosen.version, GUARD, reason, {} if isinstance(result, str) else result)
                self._count_failure()
            elif first:
                draft.make_live(chosen, False, "started", GUARD, "nothing was live, and it passed validation", result)
            else:
                self._start(draft, chosen, result.summary, result)

    def _start(self, draft: Draft, chosen: VersionRef, reason: str, report: object) -> None:
        state, options, totals = draft.state, self._settings.rollout, self._team.totals
        if len(self._evidence.usual) < _LEAST_USUAL:
            return
        debt = state.debt if draft.served else None
        terms = terms_for(self._evidence.usual.recent, debt, options.canary_episodes, options.canary_max_episodes)
        canary = Canary(chosen.version, draft.rollout.number + 1, totals.offsets, str(totals.topic_id), terms)
        draft.remember(canary=canary, judged=chosen.version)
        draft.move(candidate=chosen, candidate_share=options.canary_share)
        draft.note("canary", chosen.version, GUARD, reason, report)
        self._evidence.start(canary, options.canary_share)
        self._shown, self.activity = (-1, {}), f"version {chosen.version} is in its canary"

    def _judge(self, draft: Draft, trial: Trial) -> None:
        state, candidate = draft.state, draft.rollout.candidate
        assert candidate
        self.activity = f"version {candidate.version} is in its canary"
        if (verdict := trial.verdict) is None:
            if trial.share > draft.rollout.candidate_share:
                draft.move(candidate_share=trial.share)
                draft.note("widened", candidate.version, GUARD, f"to {trial.share:.0%} of episodes", trial.evidence())
            return
        evidence = trial.evidence()
        better = evidence["difference_low"] >= 0 or not trial.terms.margin
        reason = _VERDICTS[verdict].format("higher" if better else "not lower by more than the margin")
        draft.end_canary()
        if verdict == "promoted":
            draft.remember(debt=trial.debt_after(state.debt))
            draft.make_live(candidate, True, verdict, GUARD, reason, evidence)
            self._evidence.follow(candidate.version)
            self._failures = 0
            self._alerts.clear("guard failures")
        else:
            draft.note(verdict, candidate.version, GUARD, reason, evidence)
        if verdict == "rolled_back":
            self._count_failure()
        self._evidence.stop()

    def _scout(self, draft: Draft, latest: Manifest | None) -> None:
        """A close canary takes long. Where there is an environment, a version that is surely better need not wait."""
        trial, rollout, options = self._evidence.trial, draft.rollout, self._settings.rollout
        if not (trial and rollout.candidate and latest and (options.validation_env or self._settings.spaces.env)):
            return self.close()
        if self._validator is None:
            slow = trial.episodes >= _SCOUT_AFTER_EPISODES and trial.share < MAX_SHARE
            if (
                slow
                and rollout.latest.offset != UNSENT
                and latest.version > max(self._scouted, rollout.candidate.version)
            ):
                self.chosen, self._scouted, self._chosen_at = rollout.latest, latest.version, latest.steps
                self._validator = Validator(self._settings, rollout.latest, rollout.candidate)
        elif result := self._validator.result():
            chosen = self.chosen
            self.close()
            if chosen and not isinstance(result, str) and result.surely_better:
                draft.cancel(GUARD, f"version {chosen.version} is surely better in the validation environment")
                self.chosen = chosen
        return None

    def _count_failure(self) -> None:
        self._failures += 1
        self._alerts.set_if(
            "guard failures",
            self._failures >= _FAILURES_TO_ALERT
            and f"{_FAILURES_TO_ALERT} or more versions since the last promotion were rejected or rolled back, so "
            "training is behind the live version. See `headrace policies list`.",
        )
