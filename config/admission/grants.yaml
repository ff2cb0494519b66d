# No new RBAC grant reaches a sandbox's ServiceAccount, by name or through a group. A rule cannot
# look up which accounts are in use, so workloads.yaml gives a token only to those named here.
# This applies in every namespace, because a binding can name an account of another.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: sandbox-grants
spec:
  variables:
    - name: added
      expression: >-
        object.?subjects.orValue([]).filter(s,
        request.operation == 'CREATE' || !(s in oldObject.?subjects.orValue([])))
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [rbac.authorization.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [rolebindings, clusterrolebindings]
  matchConditions:
    - name: not-the-clusters-own
      expression: request.userInfo.username != 'system:apiserver'
    # OpenShift gives each new project this binding, which lets its pods pull the project's images.
    - name: not-openshifts-image-pullers
      expression: >-
        request.kind.kind != 'RoleBinding' || object.roleRef.kind != 'ClusterRole'
        || object.roleRef.name != 'system:image-puller'
  validations:
    - expression: >-
        !variables.added.exists(s,
        (s.kind == 'ServiceAccount' && s.name.matches('^sandboxed(-|$)'))
        || (s.kind == 'User' && s.name.matches('^system:serviceaccount:[^:]+:sandboxed(-|$)')))
      message: ServiceAccounts named sandboxed or sandboxed-* are for sandboxes, and get no rights
    - expression: >-
        !variables.added.exists(s,
        s.kind == 'Group' && s.name.matches('^system:(authenticated$|serviceaccounts(:|$))'))
      message: that group includes the ServiceAccounts of sandboxes; name accounts one by one
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: sandbox-grants
spec:
  policyName: sandbox-grants
  validationActions: [Deny]
