# Two ranks in the learner's pod, with one GPU each. They share its volume, and rank 0 answers the probes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, network-policy.yaml]
patches:
  - path: learner.yaml
