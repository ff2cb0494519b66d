"""What keeps service meshes out of a pod.

A sidecar hides who is calling, needs privileges and a way to its control plane, and never exits.
"""

NO_MESH_LABELS = {
    "sidecar.istio.io/inject": "false",
    "istio.io/dataplane-mode": "none",
    "kuma.io/sidecar-injection": "disabled",
}
NO_MESH_ANNOTATIONS = {
    "consul.hashicorp.com/connect-inject": "false",
    "linkerd.io/inject": "disabled",
}
