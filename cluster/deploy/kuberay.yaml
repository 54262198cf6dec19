# A fleet on Kubernetes, under KubeRay 1.6 or later. docs/operations.md explains it.
# Its Serve configuration is checked against Serve's schema and warmroute's. It has not been
# applied to a Kubernetes cluster.
#
#   kubectl create secret generic warmroute \
#     --from-literal=WARMROUTE_SECRET=$(openssl rand -hex 24) \
#     --from-literal=WARMROUTE_ADMIN_KEY=$(openssl rand -hex 24) \
#     --from-literal=WARMROUTE_API_KEY=$(openssl rand -hex 24) \
#     --from-literal=WARMROUTE_STORE=postgresql://user:password@host/database
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: warmroute
spec:
  serveConfigV2: |
    applications:
      - name: warmroute
        import_path: warmroute.cluster.serve_app:build
        route_prefix: null
        args:
          port: 8080
          routers: 2
          secret: $WARMROUTE_SECRET
          admin_key: $WARMROUTE_ADMIN_KEY
          store: $WARMROUTE_STORE
          tenants:
            - name: default
              keys: $WARMROUTE_API_KEY
          models:
            - model: Qwen/Qwen3-8B
              workers: 2
              max_workers: 8
        deployments:
          - name: router
            # Each pod has room for one, which is replaced in place while the other serves.
            max_surge_percent: 0
            ray_actor_options:
              num_cpus: 0.1
              resources: {router: 1}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    # Adds a GPU pod when a worker waits for one, and removes it when the worker has gone.
    enableInTreeAutoscaling: true
    # With a Redis of yours, the head's pod can be replaced while routers and workers go on serving.
    gcsFaultToleranceOptions:
      redisAddress: redis:6379
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        metadata:
          labels: {app: warmroute}
        spec:
          containers:
            - name: ray-head
              image: &image warmroute:0.2.0
              envFrom: &secrets
                - secretRef: {name: warmroute}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {memory: 8Gi}
    workerGroupSpecs:
      - groupName: routers
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          resources: '"{\"router\": 1}"'
        template:
          metadata:
            labels: {app: warmroute, warmroute/role: router}
          spec:
            containers:
              - name: ray-worker
                image: *image
                envFrom: *secrets
                env: &outlast-the-head
                  - {name: RAY_gcs_rpc_server_reconnect_timeout_s, value: "86400"}
                ports:
                  - {name: api, containerPort: 8080}
                readinessProbe:
                  httpGet: {path: /health, port: api}
                  periodSeconds: 2
                resources:
                  requests: {cpu: "2", memory: 4Gi}
                  limits: {memory: 4Gi}
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 8
        rayStartParams: {}
        template:
          metadata:
            labels: {app: warmroute}
          spec:
            containers:
              - name: ray-worker
                image: *image
                envFrom: *secrets
                env: *outlast-the-head
                resources:
                  requests: {cpu: "8", memory: 48Gi}
                  limits: {memory: 48Gi, nvidia.com/gpu: "1"}
---
# Clients call this Service. The operator's own leads to Serve's proxy, which warmroute leaves out.
apiVersion: v1
kind: Service
metadata:
  name: warmroute
spec:
  selector: {app: warmroute, warmroute/role: router}
  ports:
    - {name: api, port: 80, targetPort: api}
