# Two replicas of the demo that share their counters through one Redis:
#
#   docker compose up --build
#   for port in 8001 8002 8001 8002 8001 8002; do curl -s 127.0.0.1:$port/api/ping; echo; done

x-replica: &replica
  build: .
  command: ["--store", "redis://redis:6379"]
  init: true
  depends_on:
    redis:
      condition: service_healthy

services:
  demo-1:
    <<: *replica
    ports: ["127.0.0.1:8001:8000"]

  demo-2:
    <<: *replica
    ports: ["127.0.0.1:8002:8000"]

  redis:
    image: redis:8-alpine
    command: ["redis-server", "--save", ""]
    healthcheck:
      test: ["CMD", "redis-cli", "ping"]
      interval: 1s
      retries: 30
