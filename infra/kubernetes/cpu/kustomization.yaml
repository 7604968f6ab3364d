# For a cluster with no GPU.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
patches:
  - target: {kind: StatefulSet, name: headrace-learner}
    patch: |
      - {op: remove, path: /spec/template/spec/containers/0/resources/requests/nvidia.com~1gpu}
      - {op: remove, path: /spec/template/spec/containers/0/resources/limits/nvidia.com~1gpu}
