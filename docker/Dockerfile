# The server's images. From the repository's root:
#
#   docker build -f docker/Dockerfile -t tensorwire .                                          # CPU
#   docker build -f docker/Dockerfile -t tensorwire:cuda13 --build-arg EXTRAS=cuda13,torch .   # CUDA
#
# BASE is any glibc image with libstdc++, useradd, and python3 (3.11 or later) with its venv module.
# The CUDA image needs no CUDA base: its libraries are wheels, and the container runtime adds the driver.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
# Any of cuda13 or cuda12, torch, and cluster, with commas between.
ARG EXTRAS=""
# To build with no network, mount a folder of wheels and set these to 1 and to that folder.
ARG PIP_NO_INDEX=0
ARG PIP_FIND_LINKS
ENV PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_CACHE_DIR=1 PIP_ONLY_BINARY=:all:
WORKDIR /src
# Dependencies come before the source, so that a change to it does not download them again.
COPY pyproject.toml constraints.txt docker/requirements.py ./
RUN python3 requirements.py /tmp "$EXTRAS" \
    && python3 -m venv /opt/tools \
    && /opt/tools/bin/pip install --quiet --requirement /tmp/build.txt \
    && python3 -m venv --without-pip /opt/tensorwire \
    && /opt/tools/bin/pip --python /opt/tensorwire/bin/python install --quiet --requirement /tmp/run.txt
COPY . .
RUN /opt/tools/bin/hatchling build --target wheel \
    && /opt/tools/bin/pip --python /opt/tensorwire/bin/python install --quiet --no-deps dist/*.whl \
    && install -m 644 docker/healthcheck.py /opt/tensorwire/

FROM ${BASE}
RUN useradd --uid 10001 --user-group --create-home tensorwire \
    && install -d -o 10001 -g 10001 /var/cache/tensorwire /var/lib/tensorwire
COPY --from=build /opt/tensorwire /opt/tensorwire
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /home/tensorwire
# This host is beyond loopback, so the server refuses to start without a token.
ENV PATH=/opt/tensorwire/bin:/usr/local/bin:/usr/bin:/bin TENSORWIRE_HOST=0.0.0.0
# GPU kernels are compiled at first use. With a volume here, they outlast the container.
ENV CUPY_CACHE_DIR=/var/cache/tensorwire/cupy CUDA_CACHE_PATH=/var/cache/tensorwire/driver
EXPOSE 7470
HEALTHCHECK --interval=15s --timeout=5s --start-period=60s CMD ["python", "/opt/tensorwire/healthcheck.py"]
# No shell comes between, so SIGTERM reaches the server, which finishes accepted work and exits with 0.
ENTRYPOINT ["tensorwire"]
CMD ["serve"]
