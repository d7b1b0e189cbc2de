# On each GPU node: a built-in mount of one bucket at /mnt/prefetchd/lake, and the daemon.
# Set the image, the bucket and the cache's disk. The mount signs in as the account in
# serviceaccount.yaml, so apply that first.
apiVersion: v1
kind: ConfigMap
metadata:
  name: prefetchd
data:
  prefetchd.toml: |
    [daemon]
    jitter = "5s"
    metrics = "0.0.0.0:9753"

    [mounts.lake]
    path = "/mnt/prefetchd/lake"
    job_budget = "1TiB"

    [tables.clips]
    path = "/mnt/prefetchd/lake/clips.lance"
    columns = ["video", "caption"]
    partial = true
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: prefetchd
spec:
  selector:
    matchLabels: {app: prefetchd}
  # Replacing a pod unmounts the bucket under the node's jobs, so drain the node first.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels:
        app: prefetchd
        # azure.workload.identity/use: "true"  # on AKS
    spec:
      serviceAccountName: prefetchd
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      # The mount must see a job's processes, to let one that waits for the store be killed.
      hostPID: true
      initContainers:
        - name: directories
          image: prefetchd:0.1.0
          command: [chown, "65532:65532", /run/prefetchd, /var/lib/prefetchd]
          securityContext: {runAsUser: 0}
          volumeMounts:
            - {name: socket, mountPath: /run/prefetchd}
            - {name: state, mountPath: /var/lib/prefetchd}
      containers:
        - name: mount
          image: prefetchd:0.1.0
          # With this umask, every pod that mounts the host's directory can read the bucket.
          args: [mount, "s3://lake", /mnt/prefetchd/lake, --cache-dir, /cache, --cache-size, 2TiB,
                 --allow-other, --umask, "022", --keeper, "65532"]
          envFrom:
            - secretRef: {name: prefetchd-bucket, optional: true}
          securityContext: {privileged: true, runAsUser: 0}
          readinessProbe:
            exec: {command: [mountpoint, -q, /mnt/prefetchd/lake]}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 8Gi}
          volumeMounts:
            - {name: mounts, mountPath: /mnt/prefetchd, mountPropagation: Bidirectional}
            - {name: cache, mountPath: /cache}
        - name: daemon
          image: prefetchd:0.1.0
          args: [run, --config, /etc/prefetchd/prefetchd.toml]
          ports:
            - {name: metrics, containerPort: 9753}
          securityContext:
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # `status` touches no mount, so a hung store does not restart the daemon.
          readinessProbe:
            exec: {command: [prefetchd, status]}
            timeoutSeconds: 5
          livenessProbe:
            exec: {command: [prefetchd, status]}
            initialDelaySeconds: 10
            periodSeconds: 30
            timeoutSeconds: 20
          resources:
            requests: {cpu: 200m, memory: 256Mi}
            limits: {memory: 4Gi}
          volumeMounts:
            - {name: config, mountPath: /etc/prefetchd}
            - {name: socket, mountPath: /run/prefetchd}
            - {name: state, mountPath: /var/lib/prefetchd}
            # The mount's parent, so that a remount shows.
            - {name: mounts, mountPath: /mnt/prefetchd, mountPropagation: HostToContainer}
      volumes:
        - {name: config, configMap: {name: prefetchd}}
        - {name: socket, hostPath: {path: /run/prefetchd, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/prefetchd, type: DirectoryOrCreate}}
        - {name: mounts, hostPath: {path: /mnt/prefetchd, type: DirectoryOrCreate}}
        - {name: cache, hostPath: {path: /nvme/prefetchd, type: DirectoryOrCreate}}
