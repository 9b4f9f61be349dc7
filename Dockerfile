FROM python:3.14-slim-bookworm
# osmium's wheel links against the system's expat, whose version the base image's tag decides.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends libexpat1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 routecast && install -d -o routecast /models /state

# The dependencies have their own layer, which a change to the source does not invalidate.
COPY docker/requirements.lock /usr/src/requirements.lock
RUN python3 -m venv /opt/routecast \
    && /opt/routecast/bin/pip install --quiet --no-cache-dir --no-deps -r /usr/src/requirements.lock

COPY . /usr/src/routecast
RUN /usr/src/routecast/docker/install /opt/routecast

ENV PATH=/opt/routecast/bin:$PATH ROUTECAST_STORE=/models XDG_STATE_HOME=/state
USER 10001
VOLUME /models
EXPOSE 8000
HEALTHCHECK --interval=15s --start-period=60s \
    CMD ["python", "-c", "from urllib.request import urlopen; urlopen('http://127.0.0.1:8000/healthz')"]
ENTRYPOINT ["routecast"]
# Requires ROUTECAST_API_KEY, since it listens on a non-loopback address.
CMD ["serve", "--host", "0.0.0.0"]
