# docker compose -f docker-compose.yml -f deploy/compose.cpu.yml up
services:
  acclimate:
    build:
      target: cpu
    deploy: !reset null
  loadtest:
    build:
      target: cpu
