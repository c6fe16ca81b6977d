# What the other files extend. Not a stack of its own.

services:
  muster:
    image: ${MUSTER_IMAGE:-muster:local}
    init: true
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    healthcheck:
      test: [CMD, healthy]
      interval: 3s
      timeout: 10s
      start_period: 10m # A model may have to be downloaded.
    logging: &logging
      driver: json-file
      options: { max-size: 10m, max-file: "3" }

  # One service of each stack extends this, and so builds the image for the rest.
  builder:
    extends: muster
    build:
      context: ../..
      dockerfile: deploy/compose/Dockerfile
      args:
        PYTHON_IMAGE: ${PYTHON_IMAGE:-python:3.13-slim}

  etcd:
    image: ${ETCD_IMAGE:-gcr.io/etcd-development/etcd:v3.5.28}
    command: [etcd]
    restart: unless-stopped
    environment:
      ETCD_DATA_DIR: /etcd-data
      ETCD_AUTO_COMPACTION_RETENTION: 1h # Muster never reads history, which would grow for ever.
      ETCD_LOG_LEVEL: warn
    logging: *logging

  balancer:
    image: ${HAPROXY_IMAGE:-haproxy:3.0-alpine}
    restart: unless-stopped
    stop_grace_period: 11m # It stops once the proxies' open streams have ended.
    volumes:
      - ./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    logging: *logging
