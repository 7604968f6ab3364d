apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: headrace-learner
spec:
  replicas: 1  # A second learner would fence the first.
  serviceName: headrace-learner
  podManagementPolicy: Parallel  # Otherwise a pod that never got ready would block the change that mends it.
  selector:
    matchLabels: {app.kubernetes.io/component: learner}
  template:
    metadata:
      labels: {app.kubernetes.io/component: learner}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      # A stop waits up to 40 s for Kafka and the mirrors, and for the checkpoint on the volume as long as it takes.
      terminationGracePeriodSeconds: 120
      containers:
        - name: headrace
          image: headrace-learner
          args: [headrace, learn, /etc/headrace/headrace.toml, --no-join]
          env:
            - {name: OTEL_SERVICE_NAME, value: headrace-learner}
          envFrom:
            - secretRef: {name: headrace-learner, optional: true}
          ports:
            - {name: metrics, containerPort: 9464}
          resources:
            requests: {cpu: "2", memory: 6Gi, nvidia.com/gpu: 1}
            limits: {cpu: "4", memory: 6Gi, nvidia.com/gpu: 1}
          # /health answers once torch is loaded, and passes while the store is filled. /ready waits for that too.
          startupProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
            terminationGracePeriodSeconds: 10  # A thread that hangs takes no checkpoint.
          readinessProbe:
            httpGet: {path: /ready, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: headrace-learner
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # A learner in trouble is the one to scrape.
  selector: {app.kubernetes.io/component: learner}
  ports:
    - {name: metrics, port: 9464, targetPort: metrics}
