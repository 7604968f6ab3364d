# Each condition holds for one loop from minute 5 to minute 20, and for one scrape in another.
rule_files: [alerts.yml]
tests:
  - name: exploration_not_decaying
    interval: 1m
    input_series:
      - {series: 'headrace_condition{loop="a", condition="exploration_not_decaying"}', values: 0+0x4 1x15 0+0x5}
      - {series: 'headrace_condition{loop="b", condition="exploration_not_decaying"}', values: 0+0x19 1 0+0x5}
    alert_rule_test:
      - {eval_time: 4m, alertname: HeadraceExplorationNotDecaying}
      - eval_time: 20m
        alertname: HeadraceExplorationNotDecaying
        exp_alerts:
          - exp_labels: {loop: a, severity: warning}
            exp_annotations: {summary: "a: Agents' exploration has stopped decaying. See `headrace status`."}
      - {eval_time: 22m, alertname: HeadraceExplorationNotDecaying}
  - name: return_falling
    interval: 1m
    input_series:
      - {series: 'headrace_condition{loop="a", condition="return_falling"}', values: 0+0x4 1x15 0+0x5}
      - {series: 'headrace_condition{loop="b", condition="return_falling"}', values: 0+0x19 1 0+0x5}
    alert_rule_test:
      - {eval_time: 4m, alertname: HeadraceReturnFalling}
      - eval_time: 20m
        alertname: HeadraceReturnFalling
        exp_alerts:
          - exp_labels: {loop: a, severity: critical}
            exp_annotations: {summary: "a: The fleet's return has fallen. See `headrace status`."}
      - {eval_time: 22m, alertname: HeadraceReturnFalling}
  - name: reward_shifting
    interval: 1m
    input_series:
      - {series: 'headrace_condition{loop="a", condition="reward_shifting"}', values: 0+0x4 1x15 0+0x5}
      - {series: 'headrace_condition{loop="b", condition="reward_shifting"}', values: 0+0x19 1 0+0x5}
    alert_rule_test:
      - {eval_time: 4m, alertname: HeadraceRewardShifting}
      - eval_time: 20m
        alertname: HeadraceRewardShifting
        exp_alerts:
          - exp_labels: {loop: a, severity: critical}
            exp_annotations: {summary: "a: The reward has shifted under an unchanged version, so promotion is held. See `headrace status`."}
      - {eval_time: 22m, alertname: HeadraceRewardShifting}
  - name: late_rewards
    interval: 1m
    input_series:
      - {series: 'headrace_condition{loop="a", condition="late_rewards"}', values: 0+0x4 1x15 0+0x5}
      - {series: 'headrace_condition{loop="b", condition="late_rewards"}', values: 0+0x19 1 0+0x5}
    alert_rule_test:
      - {eval_time: 4m, alertname: HeadraceLateRewards}
      - eval_time: 20m
        alertname: HeadraceLateRewards
        exp_alerts:
          - exp_labels: {loop: a, severity: warning}
            exp_annotations: {summary: "a: Many rewards are late or match no decision, so promotion is held. See `headrace status`."}
      - {eval_time: 22m, alertname: HeadraceLateRewards}
  - name: no_data
    interval: 1m
    input_series:
      - {series: 'headrace_condition{loop="a", condition="no_data"}', values: 0+0x4 1x15 0+0x5}
      - {series: 'headrace_condition{loop="b", condition="no_data"}', values: 0+0x19 1 0+0x5}
    alert_rule_test:
      - {eval_time: 4m, alertname: HeadraceNoData}
      - eval_time: 20m
        alertname: HeadraceNoData
        exp_alerts:
          - exp_labels: {loop: a, severity: critical}
            exp_annotations: {summary: "a: No steps are coming. See `headrace status`."}
      - {eval_time: 22m, alertname: HeadraceNoData}
  - name: growing_lag
    interval: 1m
    input_series:
      - {series: 'headrace_condition{loop="a", condition="growing_lag"}', values: 0+0x4 1x15 0+0x5}
      - {series: 'headrace_condition{loop="b", condition="growing_lag"}', values: 0+0x19 1 0+0x5}
    alert_rule_test:
      - {eval_time: 4m, alertname: HeadraceGrowingLag}
      - eval_time: 20m
        alertname: HeadraceGrowingLag
        exp_alerts:
          - exp_labels: {loop: a, severity: warning}
            exp_annotations: {summary: "a: The learner is falling behind Kafka. See `headrace status`."}
      - {eval_time: 22m, alertname: HeadraceGrowingLag}
  - name: stale_agents
    interval: 1m
    input_series:
      - {series: 'headrace_condition{loop="a", condition="stale_agents"}', values: 0+0x4 1x15 0+0x5}
      - {series: 'headrace_condition{loop="b", condition="stale_agents"}', values: 0+0x19 1 0+0x5}
    alert_rule_test:
      - {eval_time: 4m, alertname: HeadraceStaleAgents}
      - eval_time: 20m
        alertname: HeadraceStaleAgents
        exp_alerts:
          - exp_labels: {loop: a, severity: warning}
            exp_annotations: {summary: "a: Some agents do not follow the rollout. See `headrace status`."}
      - {eval_time: 22m, alertname: HeadraceStaleAgents}
  - name: failing_checkpoints
    interval: 1m
    input_series:
      - {series: 'headrace_condition{loop="a", condition="failing_checkpoints"}', values: 0+0x4 1x15 0+0x5}
      - {series: 'headrace_condition{loop="b", condition="failing_checkpoints"}', values: 0+0x19 1 0+0x5}
    alert_rule_test:
      - {eval_time: 4m, alertname: HeadraceFailingCheckpoints}
      - eval_time: 20m
        alertname: HeadraceFailingCheckpoints
        exp_alerts:
          - exp_labels: {loop: a, severity: critical}
            exp_annotations: {summary: "a: Checkpoints are failing in some location. See `headrace status`."}
      - {eval_time: 22m, alertname: HeadraceFailingCheckpoints}
  - name: failing_environments
    interval: 1m
    input_series:
      - {series: 'headrace_condition{loop="a", condition="failing_environments"}', values: 0+0x4 1x15 0+0x5}
      - {series: 'headrace_condition{loop="b", condition="failing_environments"}', values: 0+0x19 1 0+0x5}
    alert_rule_test:
      - {eval_time: 4m, alertname: HeadraceFailingEnvironments}
      - eval_time: 20m
        alertname: HeadraceFailingEnvironments
        exp_alerts:
          - exp_labels: {loop: a, severity: warning}
            exp_annotations: {summary: "a: Some agents' environments keep failing. See `headrace status`."}
      - {eval_time: 22m, alertname: HeadraceFailingEnvironments}
  - name: rejections
    interval: 1m
    input_series:
      - {series: 'headrace_condition{loop="a", condition="rejections"}', values: 0+0x4 1x15 0+0x5}
      - {series: 'headrace_condition{loop="b", condition="rejections"}', values: 0+0x19 1 0+0x5}
    alert_rule_test:
      - {eval_time: 4m, alertname: HeadraceRejections}
      - eval_time: 20m
        alertname: HeadraceRejections
        exp_alerts:
          - exp_labels: {loop: a, severity: warning}
            exp_annotations: {summary: "a: Many steps are being rejected. See `headrace status`."}
      - {eval_time: 22m, alertname: HeadraceRejections}
  - name: memory
    interval: 1m
    input_series:
      - {series: 'headrace_condition{loop="a", condition="memory"}', values: 0+0x4 1x15 0+0x5}
      - {series: 'headrace_condition{loop="b", condition="memory"}', values: 0+0x19 1 0+0x5}
    alert_rule_test:
      - {eval_time: 4m, alertname: HeadraceMemory}
      - eval_time: 20m
        alertname: HeadraceMemory
        exp_alerts:
          - exp_labels: {loop: a, severity: critical}
            exp_annotations: {summary: "a: The learner's machine is nearly out of memory. See `headrace status`."}
      - {eval_time: 22m, alertname: HeadraceMemory}
  - name: other
    interval: 1m
    input_series:
      - {series: 'headrace_condition{loop="a", condition="other"}', values: 0+0x4 1x15 0+0x5}
      - {series: 'headrace_condition{loop="b", condition="other"}', values: 0+0x19 1 0+0x5}
    alert_rule_test:
      - {eval_time: 4m, alertname: HeadraceOtherAlert}
      - eval_time: 20m
        alertname: HeadraceOtherAlert
        exp_alerts:
          - exp_labels: {loop: a, severity: warning}
            exp_annotations: {summary: "a: The learner has another alert. See `headrace status`."}
      - {eval_time: 22m, alertname: HeadraceOtherAlert}
  - name: a learner that hangs, and one that is gone
    interval: 1m
    input_series:
      - {series: 'headrace_heartbeat_age_seconds{loop="a"}', values: 1x4 30+60x10}
      - {series: 'up{job="headrace", instance="learner:9464"}', values: 1x4 0+0x10}
    alert_rule_test:
      - {eval_time: 6m, alertname: HeadraceLearnerStuck}
      - {eval_time: 6m, alertname: HeadraceLearnerDown}
      - eval_time: 10m
        alertname: HeadraceLearnerStuck
        exp_alerts:
          - exp_labels: {loop: a, severity: critical}
            exp_annotations: {summary: "a: The learner answers, but its training thread does not report."}
      - eval_time: 10m
        alertname: HeadraceLearnerDown
        exp_alerts:
          - exp_labels: {job: headrace, instance: "learner:9464", severity: critical}
            exp_annotations: {summary: "The learner at learner:9464 does not answer. Agents keep their versions."}
