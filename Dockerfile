# Targets: gpu (the default), cpu, and ray for KubeRay. docs/deploy.md says how to use them.
# Any Debian image with Python 3.14 and pip will do.
ARG BASE=python:3.14-slim-bookworm
FROM ${BASE} AS base
# OpenCV, behind replay's corruptions, links these.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgl1 libglib2.0-0 \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 1000 --home-dir /data --create-home acclimate
# Weights, compiled engines and local state all go under the home folder, which is the volume.
ENV HOME=/data \
    ACCLIMATE_HOST=0.0.0.0 \
    TORCHINDUCTOR_CACHE_DIR=/data/.cache/inductor \
    HF_HUB_DISABLE_TELEMETRY=1 \
    PYTHONUNBUFFERED=1
VOLUME /data
WORKDIR /app
COPY pyproject.toml README.md deploy/constraints.txt ./
COPY models models
COPY service service
EXPOSE 8000
# The first start downloads the weights and converts the models.
HEALTHCHECK --interval=10s --timeout=5s --start-period=15m CMD ["python", "-c", "import os, urllib.request as u; p = os.environ.get('ACCLIMATE_PORT', ''); u.build_opener(u.ProxyHandler({})).open(f\"http://127.0.0.1:{p if p.isdigit() else 8000}/health/ready\")"]
CMD ["acclimate", "serve"]

FROM base AS cpu
# Give PyTorch's index of CPU builds here, and the image leaves out the CUDA libraries.
ARG PIP_EXTRA_INDEX_URL
RUN pip install --no-cache-dir -c constraints.txt ".[cpu,corruptions,onnx,transformers]"
USER 1000

FROM base AS cuda
# Some Kubernetes clusters mount the driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# torch.compile builds its launchers with a C compiler.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir -c constraints.txt ".[gpu,corruptions,onnx,transformers]"

FROM cuda AS ray
# KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir -c constraints.txt ".[ray]"
COPY deploy/ray_serve deploy/ray_serve
ENV PYTHONPATH=/app RAY_USAGE_STATS_ENABLED=0
USER 1000

FROM cuda AS gpu
USER 1000
