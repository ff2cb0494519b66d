# Name it with the label sandbox.k8s.io/policy on a Sandbox or a template, or in policyRef.
apiVersion: sandbox.k8s.io/v1alpha1
kind: SandboxPolicy
metadata:
  name: online
spec:
  network: internet
  filesystem:
    writable: [/workspace, /tmp, /dev/shm]
