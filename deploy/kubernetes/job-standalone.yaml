# A job that needs no DaemonSet, no FUSE and no privileges: it meets the restricted Pod Security
# Standard. It fetches its columns into a cache of its own, and then starts the command.
# Set the image, which needs prefetchd without extras, the table and the three sizes. It signs in as
# the account in serviceaccount.yaml, so apply that first.
apiVersion: batch/v1
kind: Job
metadata:
  name: train-standalone
spec:
  backoffLimit: 0
  template:
    metadata:
      labels:
        app: train
        # azure.workload.identity/use: "true"  # on AKS
    spec:
      serviceAccountName: prefetchd
      restartPolicy: Never
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: train
          image: trainer:1
          command: [prefetchd]
          # prefetchd sees the node's whole disk and not the volume's sizeLimit, past which the pod
          # is evicted, so --cache-size must stay below that. The volume itself is root's, so the
          # cache is a directory in it, which prefetchd makes for this user alone.
          args: [exec, "s3://lake/clips.lance", -c, "video,caption",
                 --cache-dir, /cache/prefetchd, --cache-size, 180GiB, --, python, train.py]
          env:
            - {name: HOME, value: /tmp}
          envFrom:
            - secretRef: {name: prefetchd-bucket, optional: true}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            # So that it goes to a node that has room for both volumes.
            requests: {ephemeral-storage: 210Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: cache, emptyDir: {sizeLimit: 200Gi}}
        - {name: tmp, emptyDir: {sizeLimit: 10Gi}}
