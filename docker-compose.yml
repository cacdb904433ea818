# MODELKILN_API_KEYS=… POSTGRES_PASSWORD=… docker compose [--profile gpu] up --build
name: modelkiln

x-settings: &settings
  MODELKILN_BROKER_URL: redis://redis:6379/0
  MODELKILN_DATABASE_URL: postgresql://modelkiln@postgres:5432/modelkiln
  PGPASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD}
  MODELKILN_STORAGE_URL: file:///files
  MODELKILN_RETENTION_SECONDS: ${MODELKILN_RETENTION_SECONDS:-}
  MODELKILN_WEBHOOK_SECRET: ${MODELKILN_WEBHOOK_SECRET:-}

x-modelkiln: &modelkiln
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  stop_grace_period: 30s
  volumes: [files:/files]
  depends_on:
    postgres: { condition: service_healthy }
    redis: { condition: service_healthy }

services:
  api:
    <<: *modelkiln
    build: { context: ., target: api }
    command: [modelkiln, api, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *settings
      MODELKILN_API_KEYS: ${MODELKILN_API_KEYS:?Set MODELKILN_API_KEYS}
    ports: ["8000:8000"]

  worker:
    <<: *modelkiln
    build:
      context: .
      target: worker
      args: { EXTRAS: "${MODELKILN_EXTRAS:-}" }
    command: [modelkiln, worker]
    environment:
      <<: *settings
      MODELKILN_ALLOW_CODE: ${MODELKILN_ALLOW_CODE:-false}

  gpu-worker:
    <<: *modelkiln
    profiles: [gpu]
    build: { context: ., dockerfile: Dockerfile.gpu }
    command: [modelkiln, worker]
    environment:
      <<: *settings
      MODELKILN_QUEUES: gpu
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  redis:
    image: redis:8.2.2-alpine
    # The database is the truth about a job, so the broker keeps nothing.
    command: [redis-server, --save, ""]
    restart: unless-stopped
    healthcheck: { test: [CMD, redis-cli, ping], interval: 5s }

  postgres:
    image: postgres:17.6-alpine
    restart: unless-stopped
    environment:
      POSTGRES_USER: modelkiln
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD}
    volumes: [database:/var/lib/postgresql/data]
    healthcheck: { test: [CMD, pg_isready, --host, 127.0.0.1, --username, modelkiln], interval: 5s }

volumes:
  database:
  files:
