# The CPU server. From the repository's root:
#
#   docker build -f docker/Dockerfile -t tensorwire .
#   docker run -p 7470:7470 -e TENSORWIRE_TOKEN --stop-timeout 35 tensorwire
#
# BASE is any glibc image with libstdc++, useradd, and python3 (3.11 or later) with its venv module.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
# To build with no network, mount a folder of wheels and set these to 1 and to that folder.
ARG PIP_NO_INDEX=0
ARG PIP_FIND_LINKS
ENV PIP_CONSTRAINT=/src/constraints.txt PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_CACHE_DIR=1
WORKDIR /src
COPY . .
RUN python3 -m venv /opt/tools \
    && /opt/tools/bin/pip install --quiet hatchling \
    && /opt/tools/bin/hatchling build --target wheel \
    && python3 -m venv --without-pip /opt/tensorwire \
    && /opt/tools/bin/pip --python /opt/tensorwire/bin/python install --quiet --only-binary :all: dist/*.whl \
    && install -m 644 docker/healthcheck.py /opt/tensorwire/

FROM ${BASE}
COPY --from=build /opt/tensorwire /opt/tensorwire
RUN useradd --uid 10001 --user-group --create-home tensorwire
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /home/tensorwire
# This host is beyond loopback, so the server refuses to start without a token.
ENV PATH=/opt/tensorwire/bin:/usr/local/bin:/usr/bin:/bin TENSORWIRE_HOST=0.0.0.0
EXPOSE 7470
HEALTHCHECK --interval=15s --timeout=5s --start-period=20s CMD ["python", "/opt/tensorwire/healthcheck.py"]
# No shell comes between, so SIGTERM reaches the server, which finishes accepted work and exits with 0.
ENTRYPOINT ["tensorwire"]
CMD ["serve"]
