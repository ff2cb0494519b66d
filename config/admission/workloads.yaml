# Sandboxes, templates and short forms, in namespaces labelled sandbox.k8s.io/admission=enforce.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: sandbox-workloads
spec:
  variables:
    # Settings
    - {name: requireDigests, expression: "true"}
    - {name: maxCpu, expression: "'4'"}
    - {name: maxMemory, expression: "'8Gi'"}
    # Leave these two empty to allow any runtime. Whoever creates a wasm sandbox can get native
    # code into it, so wasm is no substitute for these.
    - {name: runtimes, expression: "['gvisor', 'kata', 'firecracker']"}
    - {name: runtimeClasses, expression: "['gvisor', 'kata', 'firecracker']"}

    - {name: spec, expression: dyn(object.spec)}
    - {name: short, expression: "request.kind.group == 'sandbox.k8s.io'"}
    - name: pod
      expression: "variables.short ? dyn({}) : variables.spec.podTemplate.spec"
    - name: containers
      expression: variables.pod.?containers.orValue([]) + variables.pod.?initContainers.orValue([])
    - name: images
      expression: >-
        variables.short ? (has(variables.spec.image) ? [variables.spec.image] : [])
        : variables.containers.map(c, c.?image.orValue(''))
    - name: limits
      expression: >-
        variables.short ? [variables.spec.?resources.orValue({'cpu': '1', 'memory': '512Mi'})]
        : variables.containers.map(c, c.?resources.?limits.orValue({}))
    - name: volumes
      expression: variables.pod.?volumes.orValue([])
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [agents.x-k8s.io, extensions.agents.x-k8s.io, sandbox.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [sandboxes, sandboxtemplates]
  matchConditions:
    # So that what was there before can still be suspended, claimed and deleted.
    - name: new-or-edited
      expression: >-
        request.operation == 'CREATE' || (request.kind.group == 'sandbox.k8s.io'
        ? dyn(object.spec).?image != dyn(oldObject.spec).?image
        || dyn(object.spec).?resources != dyn(oldObject.spec).?resources
        : dyn(object.spec).podTemplate.spec != dyn(oldObject.spec).podTemplate.spec)
    # Its short form has passed already.
    - name: not-made-from-a-short-form
      expression: >-
        request.userInfo.username != 'system:serviceaccount:agent-sandbox-system:agent-sandbox-controller'
        || !object.metadata.?ownerReferences.orValue([]).exists(o, o.apiVersion.startsWith('sandbox.k8s.io/'))
  validations:
    - expression: >-
        !variables.requireDigests || variables.images.all(image, image.matches('@sha256:[0-9a-f]{64}$'))
      message: every image must be named by digest, as in NAME@sha256:...
    - expression: >-
        variables.limits.all(l, has(l.cpu) && has(l.memory)
        && quantity(string(l.cpu)).isGreaterThan(quantity('0'))
        && quantity(string(l.memory)).isGreaterThan(quantity('0')))
        && !variables.limits.map(l, string(l.cpu)).exists(n, quantity(n).isGreaterThan(quantity(variables.maxCpu)))
        && !variables.limits.map(l, string(l.memory)).exists(n, quantity(n).isGreaterThan(quantity(variables.maxMemory)))
      messageExpression: >-
        'every container needs limits, of at most cpu ' + variables.maxCpu + ' and memory ' + variables.maxMemory
    - expression: >-
        !variables.short || size(variables.runtimes) == 0 || variables.spec.runtime in variables.runtimes
      messageExpression: "'spec.runtime must be one of ' + variables.runtimes.join(', ')"
    - expression: >-
        variables.short || size(variables.runtimeClasses) == 0
        || variables.pod.?runtimeClassName.orValue('') in variables.runtimeClasses
      messageExpression: "'runtimeClassName must be one of ' + variables.runtimeClasses.join(', ')"
    - expression: >-
        !variables.pod.?hostNetwork.orValue(false) && !variables.pod.?hostPID.orValue(false)
        && !variables.pod.?hostIPC.orValue(false) && !variables.volumes.exists(v, has(v.hostPath))
        && !variables.containers.exists(c, c.?ports.orValue([]).exists(p, p.?hostPort.orValue(0) != 0))
      message: hostNetwork, hostPID, hostIPC, hostPath and hostPort are not allowed
    - expression: >-
        variables.containers.map(c, c.?securityContext.orValue({})).all(s,
        !s.?privileged.orValue(false) && !s.?allowPrivilegeEscalation.orValue(true)
        && s.?procMount.orValue('Default') == 'Default'
        && size(s.?capabilities.?add.orValue([])) == 0 && 'ALL' in s.?capabilities.?drop.orValue([]))
      message: >-
        every container needs allowPrivilegeEscalation: false and capabilities.drop: [ALL],
        and cannot have privileged, capabilities.add or procMount
    - expression: >-
        variables.containers.map(c, c.?securityContext.orValue({})).all(s,
        s.?runAsNonRoot.orValue(variables.pod.?securityContext.?runAsNonRoot.orValue(false))
        && s.?seccompProfile.?type.orValue(
        variables.pod.?securityContext.?seccompProfile.?type.orValue('Unconfined')) != 'Unconfined')
      message: every container needs runAsNonRoot and a seccompProfile, of its own or from the pod
    # grants.yaml keeps these accounts free of rights. A template's pods get no token unless it asks.
    - expression: >-
        variables.short
        || variables.pod.?serviceAccountName.orValue('').matches('^sandboxed(-|$)')
        || (!variables.pod.?automountServiceAccountToken.orValue(request.kind.kind == 'Sandbox')
        && !variables.volumes.exists(v, v.?projected.?sources.orValue([]).exists(s, has(s.serviceAccountToken))))
      message: >-
        set automountServiceAccountToken to false and project no token,
        or use a ServiceAccount named sandboxed or sandboxed-*
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: sandbox-workloads
spec:
  policyName: sandbox-workloads
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchLabels: {sandbox.k8s.io/admission: enforce}
