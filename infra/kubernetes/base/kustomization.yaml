# See docs/deploying.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [learner.yaml, agent.yaml, joiner.yaml, serve.yaml]
labels:
  - pairs: {app.kubernetes.io/name: headrace}
    includeSelectors: true
images:
  - {name: headrace-learner, newTag: 0.1.0}
  - {name: headrace-agent, newTag: 0.1.0}
# The name gets a hash of the contents, so a change of settings replaces every pod.
configMapGenerator:
  - name: headrace-settings
    files: [headrace.toml]
patches:
  - path: pod.yaml
    target: {kind: Deployment|StatefulSet}
