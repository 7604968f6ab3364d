# What every pod has. Each names its container `headrace`, and gives it a volume called `data`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: every-workload
spec:
  template:
    spec:
      automountServiceAccountToken: false
      # Otherwise each Service here puts variables that start with HEADRACE_ beside the settings' own.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: headrace
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: settings, mountPath: /etc/headrace, readOnly: true}
            - {name: kafka-ca, mountPath: /etc/kafka-ca, readOnly: true}
            - {name: data, mountPath: /var/lib/headrace}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: settings
          configMap: {name: headrace-settings}
        - name: kafka-ca
          secret: {secretName: headrace-kafka-ca, optional: true}
        - name: tmp
          emptyDir: {}
