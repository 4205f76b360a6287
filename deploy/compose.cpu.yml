# docker compose -f docker-compose.yml -f deploy/compose.cpu.yml up
services:
  acclimate:
    build:
      target: cpu
    image: acclimate:cpu
    environment:
      ACCLIMATE_DEVICE: cpu
    deploy: !reset null
  loadtest:
    build:
      target: cpu
    image: acclimate-loadtest:cpu
