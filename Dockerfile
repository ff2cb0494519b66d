# Three images: `control`, the default, has the controller, the proxies and the archiver.
# `--target runtime` is the sandbox's, and `--target interpreter` adds Jupyter and pandas to that.
FROM python:3.12-slim-trixie AS base
# The base has no bytecode, so each start would compile the standard library again.
RUN python -m compileall -q -j0 -x '/(site-packages|idlelib|lib2to3|tkinter|turtledemo|test)/' \
      "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"

FROM base AS build
# From 25.1, pip reads dependency groups.
RUN python -m venv /build && /build/bin/pip install --no-cache-dir 'pip>=25.1'
ENV PATH=/build/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /src
COPY pyproject.toml constraints.txt ./
# Of the official Kubernetes client we use only the kubeconfig loaders.
RUN python -m venv --without-pip /app \
 && pip --python /app/bin/python install --no-compile --constraint constraints.txt --group control --group tracing \
 && cd /app/lib/python*/site-packages \
 && rm --recursive kubernetes/aio \
 && find kubernetes/client/api kubernetes/client/models -type f ! -name __init__.py -delete \
 && find . -type f -regex '.*[.]\(c\|h\|pyx\|pxd\|pxi\)' -delete \
 && /app/bin/python -m compileall -q -j0 .
RUN python -m venv --without-pip /opt/sandboxd \
 && pip --python /opt/sandboxd/bin/python install --constraint constraints.txt --group runtime
COPY . .
RUN pip wheel --no-deps --wheel-dir /wheels . \
 && pip --python /app/bin/python install --no-deps /wheels/*.whl \
 && pip --python /opt/sandboxd/bin/python install --no-deps /wheels/*.whl \
 && /opt/sandboxd/bin/python -I -m dataplane.sandboxd.portable /opt/sandboxd-portable

FROM base AS runtime
# Models write for bash, also where a framework sends their commands to sh.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates curl git patch procps unzip xz-utils \
 && apt-get clean \
 && rm --recursive /var/lib/apt/lists \
 && ln --symbolic --force bash /bin/sh
# In an environment of its own, so that nothing an agent installs can break it.
COPY --from=build /opt/sandboxd /opt/sandboxd
COPY --from=build /opt/sandboxd-portable /opt/sandboxd-portable
# Group 0 may write too, because OpenShift runs a pod as any user of that group.
RUN useradd --uid 1000 --home-dir /workspace --no-create-home --shell /bin/bash agent \
 && install --directory --owner agent --group 0 --mode 775 /workspace \
 && ln --symbolic /workspace /app \
 && ln --symbolic /workspace /home/user \
 && echo 'PATH=$PATH:/workspace/.local/bin' > /etc/profile.d/workspace.sh \
 && sed '1s|.*|#!/opt/sandboxd/bin/python -I|' /opt/sandboxd/bin/sandboxd > /usr/local/bin/sandboxd \
 && chmod 755 /usr/local/bin/sandboxd
ENV HOME=/workspace PATH=$PATH:/workspace/.local/bin
USER 1000:1000
WORKDIR /workspace
EXPOSE 8888 8080 9090
ENTRYPOINT ["/usr/local/bin/sandboxd"]

FROM runtime AS interpreter
USER 0
RUN --mount=from=build,source=/build,target=/build --mount=from=build,source=/src,target=/src \
    /build/bin/pip --python /usr/local/bin/python install --no-cache-dir \
      --constraint /src/constraints.txt --group /src/pyproject.toml:interpreter
USER 1000:1000

FROM base AS control
# The archiver needs restic 0.18 or later.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends restic \
 && apt-get clean \
 && rm --recursive /var/lib/apt/lists
COPY --from=build /app /app
ARG REVISION=unknown
# It writes no file, so it runs with a read-only root.
ENV AGENT_SANDBOX_REVISION=$REVISION PYTHONDONTWRITEBYTECODE=1 PATH=/app/bin:$PATH
USER 65532:65532
EXPOSE 8080 8081
ENTRYPOINT ["/app/bin/agent-sandbox-controller"]
