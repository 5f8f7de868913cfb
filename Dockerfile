# The demo server. docker-compose.yml runs two replicas that share one Redis.
FROM python:3.15-slim

COPY . /src
RUN pip install --no-cache-dir '/src[redis,demo]'

USER nobody
EXPOSE 8000
ENTRYPOINT ["ratelimit-asgi", "demo", "--host", "0.0.0.0"]
