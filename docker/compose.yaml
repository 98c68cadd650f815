# A whole farm on one Docker host. Run ./make-passwords first; see docs/deployment.md.
name: jetfarm

x-nats-url: &nats-url nats://jetfarm:${NATS_PASSWORD:?run docker/make-passwords}@nats:4222
x-db-url: &db-url postgresql://jetfarm:${POSTGRES_PASSWORD:?run docker/make-passwords}@postgres:5432/jetfarm

x-environment: &environment
  JETFARM_CONFIG: /etc/jetfarm/farm.toml
  JETFARM_NATS: *nats-url
  # Each is passed on if it is set; see docs/observing.md.
  JETFARM_LOG:
  JETFARM_LOG_FORMAT:
  OTEL_EXPORTER_OTLP_ENDPOINT:
  OTEL_TRACES_SAMPLER:
  OTEL_TRACES_SAMPLER_ARG:

x-lasting: &lasting
  restart: unless-stopped
  logging: {driver: local}  # which rotates

x-role: &role
  <<: *lasting
  build: {context: .., dockerfile: docker/services.Dockerfile}
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 45s  # keep it 15 s above drain_s
  environment: *environment
  # The folder, since a file that is mounted alone goes stale when an editor replaces it.
  volumes: ["./config:/etc/jetfarm:ro"]
  depends_on:
    nats: {condition: service_healthy}

x-with-database: &with-database
  <<: *role
  environment:
    <<: *environment
    JETFARM_DB: *db-url
  depends_on:
    nats: {condition: service_healthy}
    migrate: {condition: service_completed_successfully}

x-worker: &worker
  <<: *role
  environment:
    <<: *environment
    HF_TOKEN:  # for gated models; passed on if it is set
  volumes: ["./config:/etc/jetfarm:ro", "models:/home/jetfarm/.cache"]

services:
  nats:
    <<: *lasting
    image: nats:2.12.15-alpine
    command: [nats-server, --config, /etc/nats/nats.conf]
    environment:
      # The server parses a variable as it does its file, where a bare word that starts with a digit is a number.
      QUOTED_PASSWORD: '"${NATS_PASSWORD:?run docker/make-passwords}"'
    ports: ["127.0.0.1:${NATS_PORT:-4222}:4222"]
    volumes: ["./nats.conf:/etc/nats/nats.conf:ro", "streams:/data"]
    stop_grace_period: 1m
    healthcheck:
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 5s
      start_period: 5m

  postgres:
    <<: *lasting
    image: postgres:17.6-bookworm
    environment:
      POSTGRES_USER: jetfarm
      POSTGRES_DB: jetfarm
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run docker/make-passwords}
    volumes: ["database:/var/lib/postgresql/data"]
    shm_size: 256m
    stop_grace_period: 1m
    healthcheck:
      # Over TCP, since the server that sets up a new volume answers on the socket, and then stops.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=jetfarm]
      interval: 5s
      start_period: 5m

  migrate:
    <<: *with-database
    command: [migrate]
    restart: "no"
    healthcheck: {disable: true}
    depends_on:
      postgres: {condition: service_healthy}

  dispatcher:
    <<: *role
    command: [dispatcher, --host=0.0.0.0, --port=8000]

  ledger:
    <<: *with-database
    command: [ledger, --host=0.0.0.0, --port=8000]

  gateway:
    <<: *with-database
    command: [gateway, --host=0.0.0.0, --port=8000, --metrics-host=0.0.0.0, --metrics-port=9100]
    ports: ["127.0.0.1:${API_PORT:-8000}:8000"]

  worker:
    <<: *worker
    build: {context: .., dockerfile: docker/worker-cpu.Dockerfile}
    command: [worker, "--model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}", --host=0.0.0.0, --port=8000]

  worker-gpu:
    <<: *worker
    profiles: [gpu]
    build: {context: .., dockerfile: docker/worker-vllm.Dockerfile}
    command: [worker, "--model=${GPU_MODEL:-Qwen/Qwen3-8B}", --engine=vllm, --host=0.0.0.0, --port=8000]
    shm_size: 8g  # vLLM's processes talk through it
    networks:
      default: {aliases: [worker]}  # Prometheus finds every worker under this name
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  prometheus:
    <<: *lasting
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=30d
      - --web.listen-address=0.0.0.0:9090
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "metrics:/prometheus"]
    healthcheck:
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 5s
      start_period: 5m

  grafana:
    <<: *lasting
    image: grafana/grafana:12.2.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run docker/make-passwords}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/jetfarm.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/jetfarm.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/jetfarm.yaml:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana

volumes:
  streams:
  database:
  models:
  metrics:
  grafana:
