# Run one profile, gpu, cpu or cluster:
#
#   TENSORWIRE_TOKEN=... docker compose -f docker/compose.yaml --profile gpu up --build --detach
#
# docs/deployment.md lists the variables. They may also be kept in docker/.env.

x-build: &build
  context: ..
  dockerfile: docker/Dockerfile

x-base: &base
  BASE: ${BASE_IMAGE:-python:3.11-slim}

x-access: &access
  TENSORWIRE_TOKEN: ${TENSORWIRE_TOKEN:-}
  TENSORWIRE_TOKEN_FILE: ${TENSORWIRE_TOKEN_FILE:-}
  TENSORWIRE_USERS: ${TENSORWIRE_USERS:-}

x-settings: &settings
  <<: *access
  TENSORWIRE_PLACES: ${TENSORWIRE_PLACES:-}
  TENSORWIRE_KERNELS: ${TENSORWIRE_KERNELS:-}
  TENSORWIRE_MEMORY_LIMIT: ${TENSORWIRE_MEMORY_LIMIT:-}
  TENSORWIRE_LEASE: ${TENSORWIRE_LEASE:-}
  TENSORWIRE_MAX_LEASE: ${TENSORWIRE_MAX_LEASE:-}
  TENSORWIRE_DATA_DIR: /var/lib/tensorwire
  TENSORWIRE_CACHE_SIZE: ${TENSORWIRE_CACHE_SIZE:-}
  TENSORWIRE_TLS_CERT: ${TENSORWIRE_TLS_CERT:-}
  TENSORWIRE_TLS_KEY: ${TENSORWIRE_TLS_KEY:-}
  TENSORWIRE_PROGRAM: ${TENSORWIRE_PROGRAM:-}
  TENSORWIRE_LOG_FORMAT: ${TENSORWIRE_LOG_FORMAT:-}

x-container: &container
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  mem_limit: ${CONTAINER_MEMORY:-0}

x-server: &server
  <<: *container
  environment: *settings
  ports: ["${PUBLISH_AT:-127.0.0.1:7470}:7470"]
  # A folder, since `tensorwire token` replaces the users file, and a mounted file would stay the old one.
  volumes:
    - ${CONFIG_FOLDER:-./config}:/etc/tensorwire:ro
    - kernels:/var/cache/tensorwire
    - data:/var/lib/tensorwire
    - ${COMMON_FOLDER:-common}:/var/lib/tensorwire/common:ro
  working_dir: /etc/tensorwire
  stop_grace_period: 35s # the server gives accepted work 30
  depends_on: &checked
    needs-token-or-users-file: { condition: service_completed_successfully }

x-cluster-image: &cluster-image
  profiles: [cluster]
  image: tensorwire:cluster
  build:
    <<: *build
    args: { <<: *base, EXTRAS: cluster }

services:
  # The server would refuse by itself, but be restarted for ever while `up --detach` reported success.
  needs-token-or-users-file:
    profiles: [cpu, gpu, cluster]
    image: ${BASE_IMAGE:-python:3.11-slim}
    user: "10001"
    network_mode: none
    environment: *access
    entrypoint:
      - sh
      - -c
      - >-
        test -n "$$TENSORWIRE_TOKEN$$TENSORWIRE_TOKEN_FILE$$TENSORWIRE_USERS" ||
        { echo "Set TENSORWIRE_TOKEN, TENSORWIRE_TOKEN_FILE or TENSORWIRE_USERS." >&2; exit 1; }

  cpu:
    <<: *server
    profiles: [cpu]
    image: tensorwire
    build:
      <<: *build
      args: *base

  gpu:
    <<: *server
    profiles: [gpu]
    image: tensorwire:cuda${CUDA_MAJOR:-13}
    build:
      <<: *build
      args: { <<: *base, EXTRAS: "cuda${CUDA_MAJOR:-13},torch" }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

  cluster:
    <<: [*cluster-image, *server]
    environment:
      <<: *settings
      TENSORWIRE_DASK: tcp://scheduler:8786
    networks: [default, dask]
    depends_on:
      <<: *checked
      scheduler: { condition: service_healthy }
      worker: { condition: service_started }

  # Each of these has a tag of its own, as services that build one tag at once can collide. The layers are shared.
  scheduler:
    <<: [*cluster-image, *container]
    image: tensorwire:scheduler
    entrypoint: [dask, scheduler, --port, "8786", --no-dashboard]
    networks: [dask]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8787/health')"]
      interval: 5s
      start_period: 60s
    depends_on: *checked

  worker:
    <<: [*cluster-image, *container]
    image: tensorwire:worker
    entrypoint: [dask, worker, "tcp://scheduler:8786", --no-dashboard]
    networks: [dask]
    healthcheck: { disable: true }
    deploy: { replicas: 2 }
    depends_on:
      scheduler: { condition: service_healthy }

networks:
  # Whoever reaches a Dask port can run any code there. So none is published, and this network has no way out.
  dask: { internal: true }

volumes:
  kernels:
  data:
  common:
