# Optional. Edit the settings at the top of each file; docs/security.md says what each refuses.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - workloads.yaml
  - policies.yaml
  - grants.yaml
