# From the repository's root:  docker build -f deploy/Dockerfile -t coord .
# RUNTIME has NVRTC, cuBLASLt and NCCL. For CPU ranks alone, debian:12-slim does.
ARG BUILDER=rust:1.95-bullseye
ARG RUNTIME=nvidia/cuda:12.8.1-runtime-ubuntu22.04

# Its glibc must be no newer than the runtime's.
FROM ${BUILDER} AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /built

FROM ${RUNTIME}
COPY --from=build /built/bin/ /usr/local/bin/
RUN install -d -o 7070 -g 7070 /var/lib/coord /job
USER 7070:7070
ENV HOME=/var/lib/coord
WORKDIR /job
EXPOSE 7070 7071
ENTRYPOINT []
CMD ["coord-worker", "--listen=0.0.0.0:7070", "--health_listen=0.0.0.0:7071", "--state_dir=/var/lib/coord", "--keys=/keys"]
