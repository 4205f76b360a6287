# The service on a GPU, with Redis, Prometheus and Grafana. `make .env` writes the three secrets.
# docs/deploy.md has the CPU variant and the load test.
name: acclimate

services:
  acclimate:
    build: &build
      context: .
      target: gpu
    # Named by target, or one variant would run the image that the other had built.
    image: acclimate:gpu
    pull_policy: build
    restart: unless-stopped
    # As process 1, the service would ignore a stop while its models load.
    init: true
    # Any other ACCLIMATE_* setting goes in this file.
    env_file:
      - path: acclimate.env
        required: false
    environment:
      ACCLIMATE_API_KEY: ${ACCLIMATE_API_KEY:?run make .env, or set it}
      ACCLIMATE_REDIS_PASSWORD: ${REDIS_PASSWORD:?run make .env, or set it}
      # Not `auto`, on which too old a driver would leave it running on the CPU.
      ACCLIMATE_DEVICE: cuda
      ACCLIMATE_STATE: redis://redis:6379/${REDIS_DATABASE:-0}
    ports:
      - ${BIND_ADDRESS:-127.0.0.1}:${SERVICE_PORT:-8000}:8000
    volumes:
      - data:/data
      - ${MODEL_FOLDER:-./deploy/models}:/models:ro
    depends_on:
      redis:
        condition: service_healthy
    # A full queue takes about 30 s on two cores, and then every stream is stored.
    stop_grace_period: 2m
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

  redis:
    image: redis:7.4.10-alpine
    restart: unless-stopped
    command:
      - redis-server
      - --appendonly
      - "yes"
      - --appendfsync
      - always
      - --maxmemory-policy
      - noeviction
      - --requirepass
      - ${REDIS_PASSWORD:?run make .env, or set it}
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run make .env, or set it}
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD, redis-cli, -e, ping]
      interval: 5s
      start_period: 5m
    stop_grace_period: 1m

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=30d
    secrets: [api_key]
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.1
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run make .env, or set it}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/acclimate.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    ports:
      - ${BIND_ADDRESS:-127.0.0.1}:${GRAFANA_PORT:-3000}:3000
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana

  loadtest:
    profiles: [loadtest]
    build: *build
    image: acclimate-loadtest:gpu
    pull_policy: build
    init: true
    command:
      - sh
      - -c
      - >-
        acclimate download /data/imagenette &&
        acclimate replay /data/imagenette --stream loadtest --limit 1000 --concurrency 2
        --corrupt none --corrupt noise --corrupt blur --feedback 0.01
    environment:
      ACCLIMATE_URL: http://acclimate:8000
      ACCLIMATE_API_KEY: ${ACCLIMATE_API_KEY:?run make .env, or set it}
    volumes:
      - data:/data
    healthcheck:
      disable: true
    depends_on:
      acclimate:
        condition: service_healthy

secrets:
  api_key:
    environment: ACCLIMATE_API_KEY

volumes:
  data:
  redis:
  prometheus:
  grafana:
