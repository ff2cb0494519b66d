FROM python:3.12-slim
COPY . /src
# The framework comes from the wheel that you put there, and never by its name from an index.
RUN pip install --no-cache-dir /src/wheels/agent_sandbox_py-*.whl /src && rm -r /src
USER 65532:65532
ENTRYPOINT ["python", "-m", "cronjob"]
