# This runtime runs only WASI modules: try `sandboxctl exec agent -- echo hello`.
# For Python and a shell, make it `container`.
apiVersion: sandbox.k8s.io/v1alpha1
kind: Sandbox
metadata:
  name: agent
spec:
  runtime: wasm
  resources: {cpu: "1", memory: 512Mi}
  policy:
    network: restricted
