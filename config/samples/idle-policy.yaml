# Label a template or a Sandbox with sandbox.k8s.io/policy=thrifty. See docs/hibernation.md.
apiVersion: sandbox.k8s.io/v1alpha1
kind: SandboxPolicy
metadata:
  name: thrifty
spec:
  idle:
    suspendAfter: 10m
    archiveAfter: 2h  # needs the Secret sandbox-archive
