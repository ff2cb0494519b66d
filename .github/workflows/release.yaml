# A tag such as v0.1.0 publishes both images, the chart and the wheel.
# It needs the variable REGISTRY, as in example.com/team, and the secrets REGISTRY_USER and REGISTRY_PASSWORD.
name: release
on:
  push:
    tags: ["v[0-9]*"]
permissions: {}
jobs:
  release:
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Run both images under the shipped manifests
        run: make setup && sudo env "PATH=$PATH" CI=true make test-images && sudo chown -R "$USER" .
      - name: Build the wheel and the chart
        run: make dist TAG="$GITHUB_REF_NAME"
      - name: Log in
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          for tool in docker "helm registry"; do
            printenv REGISTRY_PASSWORD | $tool login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin
          done
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          build=(docker buildx build --platform "linux/amd64,linux/arm64" --push)
          "${build[@]}" --build-arg REVISION="$GITHUB_SHA" --tag "$REGISTRY/agent-sandbox-py:${GITHUB_REF_NAME#v}" .
          "${build[@]}" --target runtime --tag "$REGISTRY/agent-sandbox-py-runtime:${GITHUB_REF_NAME#v}" .
          "${build[@]}" --target interpreter --tag "$REGISTRY/agent-sandbox-py-interpreter:${GITHUB_REF_NAME#v}" .
          helm push dist/agent-sandbox-py-*.tgz "oci://$REGISTRY/charts"
          gh release create "$GITHUB_REF_NAME" --verify-tag --notes "CHANGELOG.md has the steps to upgrade." dist/*
