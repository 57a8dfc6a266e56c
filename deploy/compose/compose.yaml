# Three nodes and a Redis:
#   export SOLOCRON_TOKEN=$(openssl rand -hex 16) REDIS_PASSWORD=$(openssl rand -hex 16)
#   docker compose up --build
# The dashboard is at http://127.0.0.1:9464. The first job starts after one lease.

x-node: &node
  build: { context: ../.., dockerfile: deploy/Dockerfile }
  environment:
    SOLOCRON_TOKEN: ${SOLOCRON_TOKEN:?set it to 16 or more random characters}
    REDIS_PASSWORD: ${REDIS_PASSWORD:?set it to random characters}
  volumes: ["./jobs.toml:/etc/solocron/jobs.toml:ro"]
  depends_on: [redis]
  restart: unless-stopped
  stop_grace_period: 75s
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]

services:
  one:
    <<: *node
    hostname: one
    ports: ["127.0.0.1:9464:9464"]
  two:
    <<: *node
    hostname: two
  three:
    <<: *node
    hostname: three
  redis:
    image: redis:8
    command: [redis-server, --appendonly, "yes", --requirepass, "${REDIS_PASSWORD}"]
    volumes: ["redis:/data"]
    restart: unless-stopped

volumes:
  redis:
