# Needs the KubeRay operator, a Redis, an image and a secret: see docs/scaling.md.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: acclimate
spec:
  # Two clusters at once could not ask each other for streams.
  upgradeStrategy:
    type: None
  serveConfigV2: |
    applications:
      - name: acclimate
        import_path: deploy.ray_serve.app:build
        route_prefix: /
        args: {gateways: 2, cpus: 6, gpus: 1}
        # Change the count here: a change to args would restart every replica.
        deployments:
          - {name: Replica, num_replicas: 2}
  rayClusterConfig:
    rayVersion: "2.61.0"
    # Workers follow num_replicas. KubeRay passes on no later change of their own count.
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: acclimate:ray
              envFrom: &settings
                - secretRef: {name: acclimate}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                requests: &head {cpu: "2", memory: 8Gi}
                limits: *head
    workerGroupSpecs:
      - groupName: replicas
        replicas: 2
        minReplicas: 2
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 120
            securityContext: {fsGroup: 1000}
            containers:
              - name: worker
                image: acclimate:ray
                envFrom: *settings
                env:
                  - {name: ACCLIMATE_DEVICE, value: cuda}
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "110"}
                resources:
                  requests: &worker {cpu: "8", memory: 24Gi, nvidia.com/gpu: "1"}
                  limits: *worker
                volumeMounts:
                  - {name: data, mountPath: /data}
            volumes:
              - name: data
                emptyDir: {}
