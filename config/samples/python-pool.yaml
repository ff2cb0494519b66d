# A pool of two Python sandboxes, each with a volume. The image is the one that `sandboxctl up` has.
apiVersion: extensions.agents.x-k8s.io/v1beta1
kind: SandboxTemplate
metadata:
  name: python
spec:
  podTemplate:
    spec:
      securityContext:
        runAsUser: 1000
        fsGroup: 1000
      containers:
        - name: python
          image: localhost/python:dev
          volumeMounts:
            - {name: workspace, mountPath: /workspace}
  volumeClaimTemplates:
    - metadata:
        name: workspace
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
---
apiVersion: extensions.agents.x-k8s.io/v1beta1
kind: SandboxWarmPool
metadata:
  name: python
spec:
  replicas: 2
  sandboxTemplateRef:
    name: python
