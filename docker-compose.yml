# The daemon, Prometheus and Grafana (http://127.0.0.1:3000). See docs/deployment.md.
#
#   (umask 077; echo "RANGEFETCH_TOKEN=$(openssl rand -hex 16)" >>.env)
#   docker compose up -d
#   docker compose --profile demo up -d     adds MinIO, a faulty origin and a reader
name: rangefetch

x-rangefetch: &rangefetch
  build:
    context: .
    dockerfile: service/Dockerfile
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  rangefetch:
    <<: *rangefetch
    restart: unless-stopped
    command:
      - serve
      - --config=/etc/rangefetch/config.toml
      - --listen=0.0.0.0:7460
      - --metrics-listen=0.0.0.0:7462
    environment:
      RANGEFETCH_GROUP: rangefetch
      # Docker's forwarding hides which of the host's users is on the port, so reads there need the token.
      RANGEFETCH_TOKEN: ${RANGEFETCH_TOKEN:?put a secret of your choice in .env}
      # These come from your shell or .env, where they are set.
      RANGEFETCH_ALLOW:
      RANGEFETCH_MAX_SIZE:
      RANGEFETCH_OPEN_READS:
      AWS_ACCESS_KEY_ID:
      AWS_SECRET_ACCESS_KEY:
      AWS_SESSION_TOKEN:
      AWS_DEFAULT_REGION:
      AWS_ENDPOINT_URL:
      AWS_ENDPOINT_URL_S3:
      AWS_PROFILE:
      AWS_CONFIG_FILE:
      AWS_SHARED_CREDENTIALS_FILE:
      AWS_CA_BUNDLE:
      GOOGLE_APPLICATION_CREDENTIALS:
      STORAGE_EMULATOR_HOST:
      AZURE_STORAGE_CONNECTION_STRING:
      AZURE_STORAGE_ACCOUNT_NAME:
      AZURE_STORAGE_ACCOUNT_KEY:
      AZURE_STORAGE_SAS_TOKEN:
      AZURE_STORAGE_ANON:
      AZURE_STORAGE_TENANT_ID:
      AZURE_STORAGE_CLIENT_ID:
      AZURE_STORAGE_CLIENT_SECRET:
      AZURE_AUTHORITY_HOST:
      HF_ENDPOINT:
      HF_TOKEN:
    ports: ["127.0.0.1:7460:7460"]
    volumes:
      - ./service/compose.toml:/etc/rangefetch/config.toml:ro
      - cache:/var/cache/rangefetch
      # The folder, not the socket, so that readers find the new socket after a restart.
      - socket:/run/rangefetch
    ulimits:
      nofile: 65536

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./service/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/rangefetch.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./service/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./service/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./service/grafana/dashboards:/etc/grafana/dashboards:ro
    depends_on: [prometheus]

  minio:
    profiles: [demo]
    image: ${MINIO_IMAGE:-quay.io/minio/minio:RELEASE.2025-01-20T14-49-07Z}
    command: [server, /data, --address=0.0.0.0:9000]
    environment: &minio-keys
      MINIO_ROOT_USER: demo-user
      MINIO_ROOT_PASSWORD: demo-password
    tmpfs: [/data]

  flaky:
    <<: *rangefetch
    profiles: [demo]
    entrypoint: [python, /demo/flaky_origin.py]
    command: [--listen=0.0.0.0:8000]
    healthcheck: {disable: true}
    volumes:
      - ./examples/flaky_origin.py:/demo/flaky_origin.py:ro

  reader:
    <<: *rangefetch
    profiles: [demo]
    restart: on-failure
    entrypoint: [python, /demo/reader.py]
    command: [--minio=http://minio:9000]
    environment: *minio-keys
    volumes:
      - ./service/demo/reader.py:/demo/reader.py:ro
      - socket:/run/rangefetch
      - cache:/var/cache/rangefetch:ro
    depends_on: [rangefetch, minio, flaky]

volumes:
  cache:
  socket:
  prometheus:
