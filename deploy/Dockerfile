# One image for the hub, the agent and the command. From the project's root:
#   docker build -f deploy/Dockerfile -t REGISTRY/hyperfed:0.1.0 .
# Any base with glibc, and Python 3.11 or newer with its venv module, will do.
ARG BASE=docker.io/library/python:3.13-slim

FROM ${BASE} AS build
# For a package index of your own. None of them reaches the image.
ARG PIP_INDEX_URL
ARG PIP_CERT
ARG UV_DEFAULT_INDEX
ARG SSL_CERT_FILE
RUN python3 -m venv /opt/uv && /opt/uv/bin/pip install --no-cache-dir uv
ENV UV_PROJECT_ENVIRONMENT=/opt/hyperfed UV_COMPILE_BYTECODE=1 UV_PYTHON_DOWNLOADS=never UV_NO_CACHE=1
WORKDIR /source
# The dependencies come first, so that a change of code reuses their layer.
COPY pyproject.toml uv.lock ./
RUN /opt/uv/bin/uv sync --frozen --no-dev --no-install-project
COPY . .
RUN /opt/uv/bin/uv sync --frozen --no-dev --no-editable

FROM ${BASE}
COPY --from=build /opt/hyperfed /opt/hyperfed
# It writes only to /tmp and to its data folder, so the root file system can be read-only.
ENV PATH=/opt/hyperfed/bin:$PATH HOME=/tmp PYTHONDONTWRITEBYTECODE=1 PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["hyperfed"]
