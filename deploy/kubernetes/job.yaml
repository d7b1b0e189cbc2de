# A job that has the node's daemon warm its own columns. Its image needs prefetchd, without extras.
# The node's mount reads the table, so the service account serves only the job's other reads.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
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
      containers:
        - name: train
          image: trainer:1
          command: [prefetchd]
          args: [exec, /mnt/prefetchd/lake/clips.lance, -c, "video,caption", --, python, train.py]
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: socket, mountPath: /run/prefetchd}
            - {name: mounts, mountPath: /mnt/prefetchd, mountPropagation: HostToContainer}
      volumes:
        - {name: socket, hostPath: {path: /run/prefetchd, type: Directory}}
        - {name: mounts, hostPath: {path: /mnt/prefetchd, type: Directory}}
