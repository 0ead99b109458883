# One scan on Kubernetes with KubeRay: a head that runs only the driver, and 0 to 8 GPU pods.
# Set the image and the two URLs, then:  kubectl apply -f rayjob.yaml
# docs/cluster.md describes the image and the service account.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: shardscan
spec:
  # A job cannot read KubeRay's limits, so --workers is maxReplicas times the GPUs per pod.
  entrypoint: >-
    shardscan scan s3://bucket/shards --out s3://bucket/runs/main --device cuda --workers 8
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
    rayVersion: "2.61.0" # that of the image
    enableInTreeAutoscaling: true
    autoscalerOptions:
      idleTimeoutSeconds: 300 # keeps the pods between two stages
    authOptions:
      mode: token # the dashboard accepts jobs, and KubeRay exposes it on the pod network
    headGroupSpec:
      rayStartParams: { num-cpus: "0" } # no worker is scheduled on the head
      template:
        spec:
          serviceAccountName: shardscan
          containers:
            - name: ray-head
              # Every pod needs the same Python patch version and Ray version. Never reuse a tag.
              image: &image registry.example.com/shardscan:1
              resources:
                limits: { cpu: "4", memory: 16Gi }
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: shardscan
            tolerations:
              - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
            containers:
              - name: ray-worker
                image: *image
                resources:
                  # Ray takes its CPU count from this limit: one decoder process per core.
                  limits: { cpu: "14", memory: 48Gi, nvidia.com/gpu: "1" }
