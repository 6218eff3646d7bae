# From the top of the repository: docker build --file deploy/docker/Dockerfile --tag attnd .
FROM debian:12-slim AS build
COPY --from=nvidia/cuda:13.0.0-devel-ubuntu24.04 /usr/local/cuda/ /usr/local/cuda/
WORKDIR /src
COPY tools/setup tools/
RUN tools/setup build notices
COPY . ./
RUN cmake -G Ninja -S . -B build -DATTND_TESTS=OFF -DCMAKE_CUDA_COMPILER=/usr/local/cuda/bin/nvcc \
    && cmake --build build --parallel "$(nproc)" --target attnd attnctl \
    && python3 deploy/packages/notices.py build build/bin/attnd build/bin/attnctl >NOTICES \
    && strip build/bin/attnd build/bin/attnctl

# The CUDA runtime is linked in, and the driver comes from the host.
FROM debian:12-slim
RUN apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
       ca-certificates libgrpc++1.51 libhwy1 libprometheus-cpp-core1.0 libspdlog1.10 libsystemd0 \
    && apt-get clean && rm -r /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin attnd \
    && install --directory --owner attnd --group attnd --mode 700 /var/lib/attnd
COPY --from=build /src/build/bin/ /usr/bin/
COPY --from=build /src/NOTICES /usr/share/doc/attnd/
COPY LICENSE /usr/share/doc/attnd/
# Some clusters mount the driver there, and do not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 50051
ENTRYPOINT ["/usr/bin/attnd"]
