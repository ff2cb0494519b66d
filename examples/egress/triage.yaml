# An agent that may read one repository's issues with a token that it never holds.
# It needs a cluster with a route out. The local one has none: there, see `sandboxctl demo egress`.
#
#   kubectl create secret generic github --from-file=token=token.txt
#   kubectl label secret github sandbox.k8s.io/credential=true
#   kubectl apply -f triage.yaml && kubectl wait sbx/triage --for=condition=Ready
#   sandboxctl exec triage -- python - < triage.py
apiVersion: sandbox.k8s.io/v1alpha1
kind: Sandbox
metadata:
  name: triage
spec:
  policy:
    egress:
      rules:
        - name: read-issues
          hosts: [api.github.com]
          methods: [GET]
          paths: [/repos/kubernetes-sigs/agent-sandbox/issues/**]
      credentials:
        - variable: GITHUB_TOKEN
          secret: github
          hosts: [api.github.com]
