# What a SandboxPolicy, or a short form's own, may allow; and that every sandbox is under one.
# In namespaces labelled sandbox.k8s.io/admission=enforce.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: sandbox-policy-limits
spec:
  variables:
    # Settings
    - {name: networks, expression: "['none', 'restricted', 'internet']"}
    - {name: allowBestEffort, expression: "false"}
    - {name: peerNamespaces, expression: "[]"}  # that allowTo and allowFrom may name
    # Patterns, because Kubernetes 1.30 has no CIDR functions. In order, they stand for 10.0.0.0/8,
    # 172.16.0.0/12, 192.168.0.0/16, 100.64.0.0/10, 198.18.0.0/15 and fc00::/7.
    - name: unlistable
      expression: >-
        ['^10[.]', '^172[.](1[6-9]|2.|3[01])[.]', '^192[.]168[.]',
        '^100[.](6[4-9]|[7-9].|1[01].|12[0-7])[.]', '^198[.]1[89][.]', '^(?i)f[cd][^:]{2}:']

    - name: policy
      expression: >-
        request.kind.kind == 'Sandbox' ? dyn(object.spec).?policy.orValue({}) : dyn(object.spec)
    - name: peers
      expression: variables.policy.?allowTo.orValue([]) + variables.policy.?allowFrom.orValue([])
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [sandbox.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [sandboxes, sandboxpolicies]
  matchConditions:
    - name: new-or-edited
      expression: >-
        request.operation == 'CREATE' || (request.kind.kind == 'Sandbox'
        ? dyn(object.spec).?policy != dyn(oldObject.spec).?policy : object.spec != oldObject.spec)
  validations:
    - expression: variables.policy.?network.orValue('restricted') in variables.networks
      messageExpression: "'network must be one of ' + variables.networks.join(', ')"
    - expression: >-
        !variables.peers.exists(peer, has(peer.cidr)
        && variables.unlistable.exists(closed, string(peer.cidr).matches(closed)))
      message: allowTo and allowFrom cannot list private addresses; name a sandbox or a policy instead
    - expression: >-
        variables.peers.all(peer, !('namespace' in peer) || peer['namespace'] in variables.peerNamespaces)
      message: allowTo and allowFrom cannot name that namespace
    - expression: variables.allowBestEffort || !variables.policy.?filesystem.?bestEffort.orValue(false)
      message: filesystem.bestEffort is not allowed
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: sandbox-policy-limits
spec:
  policyName: sandbox-policy-limits
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchLabels: {sandbox.k8s.io/admission: enforce}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: sandbox-policy-required
spec:
  variables:
    - name: names  # whether it names one now, and whether it did
      expression: >-
        (request.operation == 'CREATE' ? [object] : [object, oldObject]).map(o,
        has(o.metadata.labels) && o.metadata.labels != null && 'sandbox.k8s.io/policy' in o.metadata.labels)
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [agents.x-k8s.io, extensions.agents.x-k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [sandboxes, sandboxtemplates]
  validations:
    - expression: variables.names[0] || (request.operation != 'CREATE' && !variables.names[1])
      message: name a SandboxPolicy in the label sandbox.k8s.io/policy
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: sandbox-policy-required
spec:
  policyName: sandbox-policy-required
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchLabels: {sandbox.k8s.io/admission: enforce}
