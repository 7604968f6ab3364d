# A whole loop on one machine. See docs/deploying.md.
#
#   docker compose up --build --scale agent=4
#   docker compose --profile gpu up --build
name: headrace

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local}

x-check: &check
  interval: 5s
  timeout: 5s
  retries: 6
  start_period: 120s

x-environment: &environment
  HEADRACE_KAFKA__BOOTSTRAP_SERVERS: kafka:19092
  OTEL_EXPORTER_OTLP_ENDPOINT: http://collector:4318
  OTEL_METRICS_EXPORTER: none  # Prometheus scrapes the learner, so that it also sees one that is down.

x-learner: &learner
  <<: *service
  image: headrace-learner:0.1.0
  build: {context: ., dockerfile: infra/Dockerfile, target: learner}
  pull_policy: build
  command: [headrace, learn, /etc/headrace/headrace.toml]
  environment:
    <<: *environment
    OTEL_SERVICE_NAME: headrace-learner
  read_only: true
  tmpfs: ["/tmp:exec"]
  volumes:
    - ./infra/compose/loop:/etc/headrace:ro
    - learner:/var/lib/headrace
  ports: ["127.0.0.1:9464:9464"]
  mem_limit: 6g
  stop_grace_period: 120s
  depends_on:
    kafka: {condition: service_healthy}
  healthcheck:
    <<: *check
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/ready')"]
    start_period: 600s  # It may have a store to fill.

services:
  kafka:
    <<: *service
    image: apache/kafka:4.4.0
    environment:
      CLUSTER_ID: aGVhZHJhY2UtY29tcG9zZQ
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INSIDE://0.0.0.0:19092,HOST://0.0.0.0:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_TRANSACTION_STATE_LOG_NUM_PARTITIONS: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      # No replica covers a power cut here, so the page cache is written out every second.
      KAFKA_LOG_FLUSH_INTERVAL_MS: 1000
      KAFKA_LOG_FLUSH_SCHEDULER_INTERVAL_MS: 1000
    volumes: ["kafka:/var/lib/kafka/data"]
    ports: ["127.0.0.1:9092:9092"]
    stop_grace_period: 60s
    healthcheck:
      <<: *check
      # Kafka opens this port once it can take requests. Its own tools would start a JVM for every check.
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/19092"]

  learner:
    <<: *learner
    profiles: ["", cpu]  # The empty name is the profile in force when none is given.

  learner-gpu:
    <<: *learner
    profiles: [gpu]
    networks:
      default: {aliases: [learner]}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  agent:
    <<: *service
    image: headrace-agent:0.1.0
    build: {context: ., dockerfile: infra/Dockerfile, target: agent}
    pull_policy: build
    command: [headrace, agent, /etc/headrace/headrace.toml, --probe-host=0.0.0.0, --probe-port=8080]
    environment:
      <<: *environment
      OTEL_SERVICE_NAME: headrace-agent
    deploy: {replicas: 2}
    read_only: true
    tmpfs: [/tmp]
    volumes:
      - ./infra/compose/loop:/etc/headrace:ro
      - agents:/var/lib/headrace  # Shared, so that the next agent sends the spool of one that was removed.
    stop_grace_period: 45s
    depends_on:
      kafka: {condition: service_healthy}
      learner: {condition: service_healthy, required: false}
      learner-gpu: {condition: service_healthy, required: false}
    healthcheck:
      <<: *check
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/ready')"]

  collector:
    <<: *service
    image: headrace-collector:0.1.0
    build: {context: ., dockerfile: infra/Dockerfile, target: collector}
    pull_policy: build
    command: [--config=/etc/otelcol/collector.yml]
    read_only: true
    volumes: ["./infra/compose/collector.yml:/etc/otelcol/collector.yml:ro"]
    ports: ["127.0.0.1:4318:4318"]
    depends_on:
      jaeger: {condition: service_healthy}
    healthcheck:
      <<: *check
      # An export of no spans.
      test: [CMD, wget, -qO-, "--header=Content-Type: application/json", "--post-data={}", "http://127.0.0.1:4318/v1/traces"]

  jaeger:
    <<: *service
    image: jaegertracing/jaeger:2.12.0
    command: [--config=/etc/jaeger/jaeger.yml]
    volumes: ["./infra/compose/jaeger.yml:/etc/jaeger/jaeger.yml:ro"]
    ports: ["127.0.0.1:16686:16686"]
    healthcheck:
      <<: *check
      test: [CMD, wget, -qO-, "http://127.0.0.1:16686/api/services"]

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    volumes:
      - ./infra/compose/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./infra/monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    healthcheck:
      <<: *check
      test: [CMD, wget, -qO-, "http://127.0.0.1:9090/-/ready"]

  grafana:
    <<: *service
    image: grafana/grafana:12.2.0
    environment:
      # Anyone on this machine may look, and there is no account with a well-known password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/headrace.json
    volumes:
      - ./infra/compose/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./infra/compose/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./infra/monitoring/grafana-dashboard.json:/etc/grafana/dashboards/headrace.json:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]
    depends_on:
      prometheus: {condition: service_healthy}
    healthcheck:
      <<: *check
      test: [CMD, wget, -qO-, "http://127.0.0.1:3000/api/health"]

volumes:
  kafka:
  learner:
  agents:
  prometheus:
  grafana:
