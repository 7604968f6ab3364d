apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace-joiner
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/component: joiner}
  template:
    metadata:
      labels: {app.kubernetes.io/component: joiner}
    spec:
      terminationGracePeriodSeconds: 45
      containers:
        - name: headrace
          image: headrace-learner
          args: [headrace, join, /etc/headrace/headrace.toml, --probe-host=0.0.0.0, --probe-port=8080]
          env:
            - {name: OTEL_SERVICE_NAME, value: headrace-joiner}
          envFrom:
            - secretRef: {name: headrace-joiner, optional: true}
          ports:
            - {name: probes, containerPort: 8080}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {cpu: "2", memory: 1Gi}
          startupProbe:
            httpGet: {path: /health, port: probes}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health, port: probes}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: probes}
            periodSeconds: 5
            timeoutSeconds: 5
      volumes:
        - name: data  # Only a cache of what Kafka holds.
          emptyDir: {}
