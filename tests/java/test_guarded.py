import pytest

from headrace_schemas.steps import CANDIDATE, COMPARED
from tests.support.doors import history

pytestmark = pytest.mark.long


def test_a_learner_promotes_a_candidate_on_the_evidence_of_java_agents(build, loop):
    [agent] = build.start_example(loop, 1, strategy="guarded", canary_share=0.25)

    def promoted(_):
        assert agent.running, agent.last_lines()
        canaries = {change.version for change in history(loop, "canary")}
        return canaries & {change.version for change in history(loop, "promoted")}

    status = loop.until(lambda status: ": promoted: " in loop.learner.log.read_text() and promoted(status), "one", 240)
    steps = loop.stored_steps()
    assert promoted(status) & set(steps["version"][steps["arm"] == CANDIDATE])
    assert (steps["arm"] == COMPARED).any()
    assert not status.rejected
