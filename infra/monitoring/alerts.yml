# Prometheus alert rules. The learner decides each condition, by the limits under [alerts] in its settings, so these
# and `headrace status` always agree. Test them with: promtool test rules alerts.test.yml
groups:
  - name: headrace
    rules:
      - alert: HeadraceExplorationNotDecaying
        expr: max by (loop) (headrace_condition{condition="exploration_not_decaying"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.loop }}: Agents' exploration has stopped decaying. See `headrace status`."
      - alert: HeadraceReturnFalling
        expr: max by (loop) (headrace_condition{condition="return_falling"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.loop }}: The fleet's return has fallen. See `headrace status`."
      - alert: HeadraceRewardShifting
        expr: max by (loop) (headrace_condition{condition="reward_shifting"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.loop }}: The reward has shifted under an unchanged version, so promotion is held. See `headrace status`."
      - alert: HeadraceLateRewards
        expr: max by (loop) (headrace_condition{condition="late_rewards"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.loop }}: Many rewards are late or match no decision, so promotion is held. See `headrace status`."
      - alert: HeadraceNoData
        expr: max by (loop) (headrace_condition{condition="no_data"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.loop }}: No steps are coming. See `headrace status`."
      - alert: HeadraceGrowingLag
        expr: max by (loop) (headrace_condition{condition="growing_lag"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.loop }}: The learner is falling behind Kafka. See `headrace status`."
      - alert: HeadraceStaleAgents
        expr: max by (loop) (headrace_condition{condition="stale_agents"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.loop }}: Some agents do not follow the rollout. See `headrace status`."
      - alert: HeadraceFailingCheckpoints
        expr: max by (loop) (headrace_condition{condition="failing_checkpoints"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.loop }}: Checkpoints are failing in some location. See `headrace status`."
      - alert: HeadraceFailingEnvironments
        expr: max by (loop) (headrace_condition{condition="failing_environments"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.loop }}: Some agents' environments keep failing. See `headrace status`."
      - alert: HeadraceRejections
        expr: max by (loop) (headrace_condition{condition="rejections"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.loop }}: Many steps are being rejected. See `headrace status`."
      - alert: HeadraceMemory
        expr: max by (loop) (headrace_condition{condition="memory"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.loop }}: The learner's machine is nearly out of memory. See `headrace status`."
      - alert: HeadraceOtherAlert
        expr: max by (loop) (headrace_condition{condition="other"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.loop }}: The learner has another alert. See `headrace status`."
      - alert: HeadraceLearnerStuck
        expr: max by (loop) (headrace_heartbeat_age_seconds) > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.loop }}: The learner answers, but its training thread does not report."
      - alert: HeadraceLearnerDown
        expr: up{job="headrace"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The learner at {{ $labels.instance }} does not answer. Agents keep their versions."
