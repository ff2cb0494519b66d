# Two images: the controller, the proxies and the archiver by default, and the sandbox's with `--target runtime`.
FROM python:3.12-slim AS build
COPY . /src
# Neither needs what only sandboxctl and the local cluster depend on.
RUN python -m venv /app \
 && /app/bin/pip install --no-cache-dir --constraint /src/constraints.txt '/src[tracing]' \
 && /app/bin/pip uninstall --yes click k8s-agent-sandbox py-rattler rich ruamel-yaml wasmtime pip
RUN python -m venv /opt/sandboxd \
 && /opt/sandboxd/bin/pip install --no-cache-dir --constraint /src/constraints.txt \
      aiohttp asyncinotify grpclib lazy-loader msgspec protobuf setproctitle wasmtime \
 && /opt/sandboxd/bin/pip install --no-cache-dir --no-deps /src \
 && /opt/sandboxd/bin/pip uninstall --yes pip

FROM python:3.12-slim AS runtime
# In an environment of its own, so that nothing an agent installs can break it.
COPY --from=build /opt/sandboxd /opt/sandboxd
RUN useradd --uid 1000 --home-dir /workspace --no-create-home agent \
 && install --directory --owner agent --group agent /workspace \
 && ln --symbolic /workspace /app \
 && sed '1s|.*|#!/opt/sandboxd/bin/python -I|' /opt/sandboxd/bin/sandboxd > /usr/local/bin/sandboxd \
 && chmod 755 /usr/local/bin/sandboxd
ENV HOME=/workspace PATH=$PATH:/workspace/.local/bin
USER 1000:1000
WORKDIR /workspace
EXPOSE 8888 8080 9090
ENTRYPOINT ["/usr/local/bin/sandboxd"]

FROM python:3.12-slim-trixie
# The archiver needs restic 0.18 or later.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends restic \
 && rm --recursive /var/lib/apt/lists
COPY --from=build /app /app
ARG REVISION=unknown
# It writes no file, so it runs with a read-only root.
ENV AGENT_SANDBOX_REVISION=$REVISION PYTHONDONTWRITEBYTECODE=1 PATH=/app/bin:$PATH
USER 65532:65532
EXPOSE 8080 8081
ENTRYPOINT ["/app/bin/agent-sandbox-controller"]
