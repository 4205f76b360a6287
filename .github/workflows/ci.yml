name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - uses: mamba-org/setup-micromamba@v2
      - name: Install promtool and the libraries that OpenCV links
        run: sudo apt-get update && sudo apt-get install -y --no-install-recommends prometheus libgl1 libglib2.0-0
      # With CI set, the tests that need the benchmark's images would fail instead of skipping.
      - name: Lint, type-check and test
        run: env -u CI make test

  images:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      matrix:
        target: [cpu, gpu, ray]
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - name: Build
        run: docker build --target ${{ matrix.target }} --tag acclimate:${{ matrix.target }} .
      - name: Serve, until the health check passes
        run: |
          docker run --detach --name acclimate --env ACCLIMATE_API_KEY="$(openssl rand -hex 16)" \
            acclimate:${{ matrix.target }}
          until [ "$(docker inspect --format '{{.State.Health.Status}}' acclimate)" != starting ]; do
            sleep 5
          done
          docker logs acclimate
          [ "$(docker inspect --format '{{.State.Health.Status}}' acclimate)" = healthy ]
