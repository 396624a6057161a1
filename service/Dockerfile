# From the repository's root: docker build -f service/Dockerfile -t rangefetch:0.2.0 .
# BASE is a Debian or Ubuntu image whose `python` is 3.11 or newer.
ARG BASE=python:3.13-slim

FROM $BASE AS build
COPY pyproject.toml constraints.txt README.md /src/
COPY rangefetch /src/rangefetch
RUN python -m venv --without-pip /opt/rangefetch \
    && pip --python /opt/rangefetch/bin/python install --no-cache-dir -c /src/constraints.txt '/src[azure,gcs]'

FROM $BASE
# fuse3 lets a user other than root mount. A new named volume takes its owner and mode from the folder that it covers.
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends fuse3 && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 7460 rangefetch \
    && useradd --uid 7460 --gid 7460 --create-home --shell /usr/sbin/nologin rangefetch \
    && install -d -o 7460 -g 7460 -m 750 /var/cache/rangefetch /run/rangefetch
COPY --from=build /opt/rangefetch /opt/rangefetch
ENV PATH=/opt/rangefetch/bin:$PATH \
    RANGEFETCH_CACHE_DIR=/var/cache/rangefetch \
    RANGEFETCH_SOCKET=/run/rangefetch/daemon.sock
USER 7460:7460
VOLUME /var/cache/rangefetch
EXPOSE 7460 7462
HEALTHCHECK --interval=30s --timeout=10s --start-period=30s CMD ["rangefetch", "status", "--json"]
ENTRYPOINT ["rangefetch"]
CMD ["serve"]
