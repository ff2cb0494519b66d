FROM python:3.12-slim AS build
COPY . /src
# The controller needs none of what sandboxctl and the local cluster depend on.
RUN python -m venv /app \
 && /app/bin/pip install --no-cache-dir --constraint /src/constraints.txt '/src[tracing]' \
 && /app/bin/pip uninstall --yes click cryptography py-rattler rich ruamel-yaml pip

FROM python:3.12-slim
COPY --from=build /app /app
ARG REVISION=unknown
# It writes no file, so it runs with a read-only root.
ENV AGENT_SANDBOX_REVISION=$REVISION PYTHONDONTWRITEBYTECODE=1
USER 65532:65532
EXPOSE 8080 8081
ENTRYPOINT ["/app/bin/agent-sandbox-controller"]
