# No image is published. Build the Dockerfile, push it, and name it here.
image:
  repository: localhost/agent-sandbox-py
  tag: ""  # the chart's appVersion by default
  pullSecrets: []

# The Dockerfile's other image, for a short form that names none.
runtimeImage: ""

replicas: 2

# Let a short form have a namespace of its own. The controller may then create and delete any.
dedicatedNamespaces: false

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

router:
  enabled: true
  replicas: 2
  # Or tokenreview, scoped-token or allow-all. See docs/router.md for whom each admits.
  auth: port-forward-or-token
  # The Secret sandbox-router, if there is one, is mounted at /etc/sandbox-router.
  extraArgs: []
  env: []
  resources:
    requests:
      cpu: 100m
      memory: 128Mi
    limits:
      memory: 1Gi

# Resolves the names of a SandboxPolicy's peers: see docs/policies.md.
dns:
  enabled: true
  replicas: 2
  resources:
    requests:
      cpu: 100m
      memory: 128Mi
    limits:
      memory: 1Gi

# The egress gateway. It is off by default: see docs/egress.md.
egress:
  enabled: false
  replicas: 2
  # The cluster-wide admission policy that it needs. False in a second release on one cluster.
  guard: true
  extraArgs: []
  resources:
    requests:
      cpu: 100m
      memory: 128Mi
    limits:
      memory: 1Gi

# For all of these pods.
nodeSelector: {}
tolerations: []
priorityClassName: ""
