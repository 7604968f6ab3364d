apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: headrace-learner
spec:
  template:
    spec:
      containers:
        - name: headrace
          args:
            - torchrun
            - --standalone
            - --nproc-per-node=2
            - --max-restarts=3
            - --local-addr=127.0.0.1
            - --shutdown-timeout=110  # By default torchrun kills its ranks 30 s after a SIGTERM.
            - -m
            - headrace_cli
            - learn
            - /etc/headrace/headrace.toml
            - --no-join
          resources:
            requests: {cpu: "4", memory: 12Gi, nvidia.com/gpu: 2}
            limits: {cpu: "8", memory: 12Gi, nvidia.com/gpu: 2}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: shared-memory  # NCCL needs more than a container's 64 MB.
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
