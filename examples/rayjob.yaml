# A sweep on Kubernetes, with the KubeRay operator 1.6 or later: kubectl apply -f examples/rayjob.yaml
# Edit the two lines marked EDIT. The cluster starts without workers, and is deleted when the sweep ends.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: cbmsweep
spec:
  # --cluster-gpus is maxReplicas times a worker's GPUs. Without it, a sweep would see only the head's CPUs.
  entrypoint: cbmsweep run mcbm_cub --out /mnt/shared/results/mcbm_cub --cluster-gpus 8
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    authOptions: {mode: token}  # KubeRay makes the token that Ray demands, and gives it to every pod.
    headGroupSpec:
      rayStartParams: {disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: &image registry.example.com/cbmsweep:latest  # EDIT: an image with cbmsweep installed.
              env:
                - {name: CBMSWEEP_DOWNLOADS, value: /mnt/shared/downloads}
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /mnt/shared}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: cbmsweep}  # EDIT: a ReadWriteMany claim, for data and results.
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                resources:
                  limits: {cpu: "7", memory: 28Gi, nvidia.com/gpu: "1"}
                volumeMounts: *mounts
            volumes: *volumes
