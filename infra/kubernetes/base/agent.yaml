apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace-agent
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: agent}
  template:
    metadata:
      labels: {app.kubernetes.io/component: agent}
    spec:
      terminationGracePeriodSeconds: 45
      containers:
        - name: headrace
          image: headrace-agent
          args: [headrace, agent, /etc/headrace/headrace.toml, --probe-host=0.0.0.0, --probe-port=8080]
          env:
            - {name: OTEL_SERVICE_NAME, value: headrace-agent}
          envFrom:
            - secretRef: {name: headrace-agent, optional: true}
          ports:
            - {name: probes, containerPort: 8080}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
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
        - name: data  # The spool outlives a restart of the container. Simulated steps are not worth a volume.
          emptyDir: {}
