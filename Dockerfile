# Two images: `--target api`, which has no conversion library, and `--target worker`.
FROM python:3.11.14-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore MODELKILN_DATA_DIR=/data
RUN useradd --uid 10001 --create-home modelkiln && install --directory --owner modelkiln /data /files
WORKDIR /source

FROM base AS api
COPY requirements/api.txt .
RUN pip install --require-hashes --requirement api.txt
COPY . .
RUN pip install --no-deps --no-build-isolation .
USER 10001
WORKDIR /data
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/healthz')"]
CMD ["modelkiln", "api", "--host", "0.0.0.0"]

FROM base AS worker
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 libseccomp2 && rm -rf /var/lib/apt/lists
COPY requirements.txt .
RUN pip install --require-hashes --requirement requirements.txt
COPY . .
# Comma-separated: torch, huggingface, paddle, tensorrt-rtx.
ARG EXTRAS=""
RUN pip install --no-build-isolation ".${EXTRAS:+[$EXTRAS]}"
USER 10001
WORKDIR /data
ENV MODELKILN_HEARTBEAT_FILE=/tmp/heartbeat
HEALTHCHECK --start-period=60s CMD find "$MODELKILN_HEARTBEAT_FILE" -mmin -1 | grep -q .
CMD ["modelkiln", "worker"]
