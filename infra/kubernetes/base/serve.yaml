# A StatefulSet for its volumes: decisions that are spooled while Kafka is away must outlive the pod, and a replica
# that starts just then serves from its cached policy.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: headrace-serve
spec:
  replicas: 2
  serviceName: headrace-serve
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/component: serve}
  template:
    metadata:
      labels: {app.kubernetes.io/component: serve}
    spec:
      terminationGracePeriodSeconds: 60
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: serve}
      containers:
        - name: headrace
          image: headrace-agent
          args: [headrace, serve, /etc/headrace/headrace.toml, --host=0.0.0.0, --port=8000]
          env:
            - {name: OTEL_SERVICE_NAME, value: headrace-serve}
            - name: HEADRACE_SERVE_TOKEN
              valueFrom:
                secretKeyRef: {name: headrace-serve-token, key: token}
          envFrom:
            - secretRef: {name: headrace-serve, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "1", memory: 256Mi}
            limits: {cpu: "2", memory: 1Gi}
          lifecycle:
            # Requests still come for a moment after the pod has left the Service.
            preStop:
              exec: {command: [sleep, "5"]}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 3
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: headrace-serve
spec:
  selector: {app.kubernetes.io/component: serve}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: headrace-serve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: serve}
