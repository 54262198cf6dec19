# One image for every node of a cluster, and for `warmroute up` and `warmroute worker`.
# It has not been built. From the repository's root:
#
#   docker build -f cluster/deploy/Dockerfile -t warmroute:0.2.0 .
#
# `--build-arg EXTRAS=` leaves out vLLM, for routers in front of engines that run elsewhere.
FROM python:3.12-slim-bookworm

# vLLM's wheels bring CUDA's libraries, and the host brings the driver. Triton compiles small C
# programs as it runs, and KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=vllm
RUN --mount=source=.,target=/source,rw \
    pip install --no-cache-dir "/source${EXTRAS:+[$EXTRAS]}"

RUN useradd --create-home --uid 1000 warmroute
USER 1000
WORKDIR /home/warmroute
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_worker_niceness=0 \
    HF_HUB_DISABLE_TELEMETRY=1

CMD ["warmroute", "--help"]
