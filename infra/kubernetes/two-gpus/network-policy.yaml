# Torchrun listens on every interface, and runs what it is sent. Only the metrics may be reached from outside the pod.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: headrace-learner
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: headrace, app.kubernetes.io/component: learner}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: metrics}]
