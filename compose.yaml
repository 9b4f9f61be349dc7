# docker compose up        the service and the nightly job; see docs/deployment.md
# docker compose up demo   the demo alone, which needs no data

# With no `image` key, each service gets its own tag. The builds share all their layers.
x-routecast: &routecast
  build: .
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  service:
    <<: *routecast
    restart: unless-stopped
    stop_grace_period: 30s
    # The flags override the file, since the published port and the health check depend on them.
    command: [serve, --config, /fleet/routecast.toml, --host, 0.0.0.0, --port, "8000"]
    environment: [ROUTECAST_API_KEY]
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["models:/models:ro", "state:/state", "${FLEET:-./fleet}:/fleet:ro"]

  nightly:
    <<: *routecast
    restart: unless-stopped
    command: [retrain, --config, /fleet/routecast.toml, --cron, "0 3 * * *"]
    healthcheck: {disable: true}
    volumes: ["models:/models", "${FLEET:-./fleet}:/fleet:ro"]

  demo:
    <<: *routecast
    profiles: [demo]
    command: [demo]
    # The demo holds only simulated trips, and its port is published on loopback only.
    environment: {ROUTECAST_HOST: 0.0.0.0, ROUTECAST_NO_AUTH: "true"}
    ports: ["127.0.0.1:8000:8000"]

volumes:
  models:
  state:  # the last valid closures, which must outlast a restart
