# From the repository's root: docker build -f infra/Dockerfile --target agent|learner|collector .

FROM python:3.11-slim-bookworm AS tools
RUN pip install --no-cache-dir uv==0.14.0
WORKDIR /src

# Dependencies come first, so that a change to the code does not fetch them again.
FROM tools AS agent-build
COPY pyproject.toml constraints.txt ./
RUN --mount=type=cache,target=/root/.cache/uv \
    uv venv /opt/headrace && uv pip install --python /opt/headrace --compile-bytecode \
    --constraints constraints.txt --requirements pyproject.toml --extra serve --extra registry
COPY . ./
RUN uv pip install --python /opt/headrace --compile-bytecode --no-deps .

FROM tools AS learner-build
COPY pyproject.toml constraints.txt ./
RUN --mount=type=cache,target=/root/.cache/uv \
    uv venv /opt/headrace && uv pip install --python /opt/headrace --compile-bytecode \
    --constraints constraints.txt --requirements pyproject.toml --extra learner --extra parquet --extra registry --extra s3
COPY . ./
RUN uv pip install --python /opt/headrace --compile-bytecode --no-deps .

FROM python:3.11-slim-bookworm AS runtime
RUN apt-get update && apt-get install -y --no-install-recommends tini && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --no-create-home --home-dir /tmp headrace && install -d -o 10001 -g 10001 /var/lib/headrace
# USER stands in for the passwd entry that a cluster's own choice of uid would lack. The folders are below the
# volume's top, which belongs to root on Kubernetes and so cannot be made private.
ENV PATH=/opt/headrace/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    HOME=/tmp \
    USER=headrace \
    HEADRACE_DATA_DIR=/var/lib/headrace/data \
    HEADRACE_STATE_DIR=/var/lib/headrace/state \
    HEADRACE_CACHE_DIR=/var/lib/headrace/cache
WORKDIR /var/lib/headrace
# The kernel drops a SIGTERM to process 1 until it has a handler, as while Python is still importing.
ENTRYPOINT ["tini", "--"]

# Runs `headrace agent` and `headrace serve`. It has no torch and no RocksDB.
FROM runtime AS agent
COPY --from=agent-build /opt/headrace /opt/headrace
USER 10001:10001
CMD ["headrace", "agent", "/etc/headrace/headrace.toml"]

# Runs the learner, joiners and the commands for operators. Torch's wheel brings CUDA, so it also serves on a GPU.
FROM runtime AS learner
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY --from=learner-build /opt/headrace /opt/headrace
# Where some clusters mount the GPU driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
CMD ["headrace", "learn", "/etc/headrace/headrace.toml"]

# The collector's own image holds no program that a health check could run.
FROM alpine:3.22 AS collector
COPY --from=otel/opentelemetry-collector:0.139.0 /otelcol /usr/local/bin/otelcol
USER 10001:10001
ENTRYPOINT ["otelcol"]
