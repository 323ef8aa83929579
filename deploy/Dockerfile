# From the repository's root:  docker build -f deploy/Dockerfile -t coord .
# RUNTIME has NVRTC, cuBLASLt and NCCL. For CPU ranks alone, debian:12-slim does.
ARG BUILDER=rust:1.95-bullseye
ARG RUNTIME=nvidia/cuda:12.9.1-runtime-ubuntu22.04

# Its glibc must be no newer than the runtime's.
FROM ${BUILDER} AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /built

FROM ${RUNTIME}
# NVIDIA's images name their NCCL, and those before 2.27 can hang.
RUN test -z "$NCCL_VERSION" || dpkg --compare-versions "$NCCL_VERSION" ge 2.27 \
    || { echo "RUNTIME has NCCL $NCCL_VERSION: choose one with 2.27 or later" >&2; exit 1; }
# Without libibverbs, NCCL takes TCP over InfiniBand. The compatibility driver would replace an
# older one of the host's, and fails on GeForce cards.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/* /usr/local/cuda*/compat
# NVIDIA's own rule asks most cards for the image's CUDA. Ranks load machine code, never PTX, and so
# run on any driver for CUDA 12.
ENV NVIDIA_REQUIRE_CUDA="cuda>=12.0"
COPY --from=build /built/bin/ /usr/local/bin/
RUN install -d -o 7070 -g 7070 /var/lib/coord /job
USER 7070:7070
ENV HOME=/var/lib/coord
WORKDIR /job
EXPOSE 7070 7071
ENTRYPOINT []
CMD ["coord-worker", "--listen=0.0.0.0:7070", "--health_listen=0.0.0.0:7071", "--state_dir=/var/lib/coord", "--keys=/keys"]
