# From the repository's root: docker build -f service/Dockerfile -t rangefetch .
FROM python:3.13-slim AS build
COPY pyproject.toml README.md /src/
COPY rangefetch /src/rangefetch
RUN python -m venv --without-pip /opt/rangefetch \
    && pip --python /opt/rangefetch/bin/python install --no-cache-dir '/src[azure,gcs]'

FROM python:3.13-slim
COPY --from=build /opt/rangefetch /opt/rangefetch
# A new named volume takes its owner and mode from the folder that it covers.
RUN groupadd --gid 7460 rangefetch \
    && useradd --uid 7460 --gid 7460 --create-home --shell /usr/sbin/nologin rangefetch \
    && install -d -o 7460 -g 7460 -m 750 /var/cache/rangefetch /run/rangefetch
ENV PATH=/opt/rangefetch/bin:$PATH \
    RANGEFETCH_CACHE_DIR=/var/cache/rangefetch \
    RANGEFETCH_SOCKET=/run/rangefetch/daemon.sock
USER 7460:7460
VOLUME /var/cache/rangefetch
EXPOSE 7460 7462
HEALTHCHECK --interval=30s --timeout=10s --start-period=30s CMD ["rangefetch", "status", "--json"]
ENTRYPOINT ["rangefetch"]
CMD ["serve"]
