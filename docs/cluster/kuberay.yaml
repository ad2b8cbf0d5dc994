# NOT RUN: docs/cluster.md says how it was checked.
# IMAGE has Antiphon installed, .venv/bin on the path and /root as its home. The claim
# `antiphon-shared` is a ReadWriteMany volume of yours.
apiVersion: v1
kind: ConfigMap
metadata:
  name: antiphon-bootstrap
data:
  # Without this file in its home, the head asks cloud metadata services where it is running.
  ray_bootstrap_config.yaml: "{}"
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: antiphon
spec:
  rayVersion: 2.61.0
  authOptions:
    mode: token
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: {}
    template:
      spec:
        containers:
          - name: ray
            image: IMAGE
            env:
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - {name: RAY_USAGE_STATS_REPORT_URL, value: ""}
            resources: &resources
              limits: {cpu: "14", memory: 100Gi, nvidia.com/gpu: "1"}
            volumeMounts:
              - &shared-mount {name: shared, mountPath: /shared}
              - name: bootstrap
                mountPath: /root/ray_bootstrap_config.yaml
                subPath: ray_bootstrap_config.yaml
        volumes:
          - &shared {name: shared, persistentVolumeClaim: {claimName: antiphon-shared}}
          - {name: bootstrap, configMap: {name: antiphon-bootstrap}}
  workerGroupSpecs:
    - groupName: gpus
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray
              image: IMAGE
              resources: *resources
              volumeMounts: [*shared-mount]
          volumes: [*shared]
