# No image is published. Build the Dockerfile, push it, and name it here.
image:
  repository: localhost/agent-sandbox-py
  tag: ""  # the chart's appVersion by default
  pullSecrets: []

replicas: 2

# Also control claims, pools and templates.
extensions: true

# Serve only the release's namespace, with Roles instead of ClusterRoles.
namespaced: false

# More flags, such as --sandbox-warm-pool-max-replicas=100.
extraArgs: []
env: []

# The files of the ConfigMap agent-sandbox-config, such as allowed-label-domains.
config: {}

# No CPU limit: a throttled leader answers claims late, and may lose its Lease.
resources:
  requests:
    cpu: 100m
    memory: 256Mi
  limits:
    memory: 1Gi

nodeSelector: {}
tolerations: []
priorityClassName: ""
