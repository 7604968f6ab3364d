global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: headrace
    static_configs:
      - targets: ["learner:9464"]
