# API Priority and Fairness for the controller. Without it, its requests share the level
# workload-low with every other ServiceAccount's. If you installed it in another namespace than
# agent-sandbox-system, change the three subjects.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata:
  name: agent-sandbox-claims
  labels: {app: agent-sandbox-controller}
spec:
  type: Limited
  limited:
    nominalConcurrencyShares: 30
    lendablePercent: 0 # lent seats take ten seconds to come back, and a burst is over by then
    limitResponse:
      type: Queue
      queuing: {queues: 16, handSize: 4, queueLengthLimit: 100}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata:
  name: agent-sandbox-bulk
  labels: {app: agent-sandbox-controller}
spec:
  type: Limited
  limited:
    nominalConcurrencyShares: 20
    lendablePercent: 50
    limitResponse:
      type: Queue
      queuing: {queues: 16, handSize: 4, queueLengthLimit: 100}
---
# A renewal that waits behind other work costs the leader its Lease.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: agent-sandbox-lease
  labels: {app: agent-sandbox-controller}
spec:
  priorityLevelConfiguration: {name: leader-election}
  matchingPrecedence: 950
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {name: agent-sandbox-controller, namespace: agent-sandbox-system}
      resourceRules:
        - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: ["*"], namespaces: ["*"]}
---
# Handing a sandbox over: the take, the commit, and the patch that protects its pod from eviction.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: agent-sandbox-claims
  labels: {app: agent-sandbox-controller}
spec:
  priorityLevelConfiguration: {name: agent-sandbox-claims}
  matchingPrecedence: 960
  distinguisherMethod: {type: ByNamespace}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {name: agent-sandbox-controller, namespace: agent-sandbox-system}
      resourceRules:
        - {apiGroups: [agents.x-k8s.io], resources: [sandboxes], verbs: [patch], namespaces: ["*"]}
        - {apiGroups: [""], resources: [pods], verbs: [patch], namespaces: ["*"]}
        - apiGroups: [extensions.agents.x-k8s.io]
          resources: [sandboxclaims/status]
          verbs: [patch]
          namespaces: ["*"]
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: agent-sandbox-bulk
  labels: {app: agent-sandbox-controller}
spec:
  priorityLevelConfiguration: {name: agent-sandbox-bulk}
  matchingPrecedence: 970
  distinguisherMethod: {type: ByNamespace}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {name: agent-sandbox-controller, namespace: agent-sandbox-system}
      resourceRules:
        - {apiGroups: ["*"], resources: ["*"], verbs: ["*"], namespaces: ["*"], clusterScope: true}
